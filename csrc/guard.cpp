#include "guard.h"

namespace flatparams {
namespace {

// How many containers ahead to prefetch. The word after an object's header is next to a dict's tag.
constexpr size_t kAhead = 16;

// Up to Python 3.13 a dict carries a tag that changes with every write. Zero means unknown.
uint64_t version_of([[maybe_unused]] PyObject* container) {
#if PY_VERSION_HEX < 0x030E0000 && !defined(Py_GIL_DISABLED)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  auto* dict = PyDict_Check(container) ? reinterpret_cast<PyDictObject*>(container) : nullptr;
  // In 3.13 an object's attributes may lie in the object itself, and setting one then leaves its dict's tag alone.
  if (dict && (PY_VERSION_HEX < 0x030D0000 || !dict->ma_values)) return dict->ma_version_tag;
#pragma GCC diagnostic pop
#endif
  return 0;
}

}  // namespace

Guard::Guard(nb::list whole, nb::list entries, nb::object check) : check_(check) {
  nb::list keep;
  keep.append(check);
  auto add = [&](nb::handle item) {
    keep.append(item);
    items_.push_back(item.ptr());
  };
  auto close = [&](nb::handle container, size_t first, bool all) {
    keep.append(container);
    watched_.push_back({container.ptr(), version_of(container.ptr()), uint32_t(first),
                        uint32_t(items_.size() - first), all});
  };
  for (nb::handle container : whole) {
    size_t first = items_.size();
    if (PyDict_Check(container.ptr())) {
      for (auto [key, value] : nb::borrow<nb::dict>(container)) add(key), add(value);
    } else {
      for (nb::handle item : nb::cast<nb::list>(container)) add(item);
    }
    close(container, first, true);
  }
  for (nb::handle entry : entries) {
    size_t first = items_.size();
    nb::dict container = nb::cast<nb::dict>(entry[0]);
    for (nb::handle key : entry[1]) add(key), add(container[key]);
    close(container, first, false);
  }
  kept = keep;
}

bool Guard::unchanged(const Watched& watched) const {
  PyObject* container = watched.container;
  PyObject* const* expected = items_.data() + watched.first;
  if (!watched.whole) {
    for (uint32_t i = 0; i < watched.count; i += 2)
      if (PyDict_GetItem(container, expected[i]) != expected[i + 1]) return false;
    return true;
  }
  if (PyList_Check(container)) {
    if (PyList_GET_SIZE(container) != watched.count) return false;
    for (uint32_t i = 0; i < watched.count; ++i)
      if (PyList_GET_ITEM(container, i) != expected[i]) return false;
    return true;
  }
  if (2 * PyDict_GET_SIZE(container) != watched.count) return false;
  Py_ssize_t position = 0;
  PyObject *key, *value;
  for (uint32_t i = 0; i < watched.count; i += 2) {
    PyDict_Next(container, &position, &key, &value);
    if (key != expected[i] || value != expected[i + 1]) return false;
  }
  return true;
}

bool Guard::holds(uint64_t call) {
  if (checked_in_ == call) return true;
  for (size_t i = 0; i < watched_.size(); ++i) {
    Watched& watched = watched_[i];
    if (i + kAhead < watched_.size()) __builtin_prefetch(watched_[i + kAhead].container + 1);
    uint64_t version = version_of(watched.container);
    if (version && version == watched.version) continue;
    if (!unchanged(watched)) return false;
    watched.version = version;
  }
  if (!check_.is_none() && !nb::cast<bool>(check_())) return false;
  checked_in_ = call;
  return true;
}

}  // namespace flatparams
