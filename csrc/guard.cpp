#include "guard.h"

namespace flatparams {
namespace {

// The tag of a container that has none. It is never seen to have this value.
constexpr uint64_t kUntagged = 0;

#if PY_VERSION_HEX < 0x030E0000 || defined(Py_GIL_DISABLED)
// Up to Python 3.13 a dict carries a tag that changes with every write.
const uint64_t* tag_in([[maybe_unused]] PyDictObject* dict) {
#ifdef Py_GIL_DISABLED
  return &kUntagged;
#else
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return &dict->ma_version_tag;
#pragma GCC diagnostic pop
#endif
}
#else
// Later versions call a watcher before every write. Dicts share these tags by their addresses, and a write to one only
// makes the others be compared once more.
uint64_t tags[1 << 15];

uint64_t* shared_tag(void* dict) { return &tags[reinterpret_cast<uintptr_t>(dict) / 64 % std::size(tags)]; }

const uint64_t* tag_in(PyDictObject* dict) {
  static int watcher = PyDict_AddWatcher([](PyDict_WatchEvent, PyObject* written, PyObject*, PyObject*) {
    ++*shared_tag(written);
    return 0;
  });
  if (watcher >= 0 && PyDict_Watch(watcher, reinterpret_cast<PyObject*>(dict)) == 0) return shared_tag(dict);
  PyErr_Clear();  // others have taken all the watchers
  return &kUntagged;
}
#endif

const uint64_t* tag_of(PyObject* container) {
  auto* dict = PyDict_Check(container) ? reinterpret_cast<PyDictObject*>(container) : nullptr;
  // From 3.13 an object's attributes may lie in the object itself, and its dict then hears nothing of a write to one.
  return dict && (PY_VERSION_HEX < 0x030D0000 || !dict->ma_values) ? tag_in(dict) : &kUntagged;
}

uint64_t seen(const uint64_t* tag) { return tag == &kUntagged ? ~kUntagged : *tag; }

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
    watched_.push_back({container.ptr(), uint32_t(first), uint32_t(items_.size() - first), all});
    const uint64_t* tag = tag_of(container.ptr());
    tags_.push_back({tag, seen(tag)});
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
    nb::object holder = entry[0];
    bool is_dict = PyDict_Check(holder.ptr());
    nb::dict container = nb::cast<nb::dict>(is_dict ? holder : nb::getattr(holder, "__dict__"));
    if (PyObject** slot = is_dict ? nullptr : _PyObject_GetDictPtr(holder.ptr())) {
      // The address of its dict serves as a tag.
      keep.append(holder);
      watched_.push_back({nullptr, 0, 0, false});
      tags_.push_back({reinterpret_cast<const uint64_t*>(slot), reinterpret_cast<uintptr_t>(*slot)});
    }
    for (nb::handle key : entry[1]) add(key), add(container[key]);
    close(container, first, false);
  }
  kept = keep;
}

bool Guard::unchanged(const Watched& watched) const {
  PyObject* container = watched.container;
  if (!container) return false;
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

bool Guard::untouched(size_t part, size_t parts) const {
  uint64_t differs = 0;
  for (size_t i = tags_.size() * part / parts, end = tags_.size() * (part + 1) / parts; i < end; ++i)
    differs |= *tags_[i].word ^ tags_[i].seen;
  return !differs;
}

bool Guard::holds(uint64_t call) {
  if (checked_in_ == call) return true;
  for (size_t i = untouched_in == call ? tags_.size() : 0; i < tags_.size(); ++i) {
    Tag& tag = tags_[i];
    if (__builtin_expect(*tag.word == tag.seen, 1)) continue;
    if (!unchanged(watched_[i])) return false;
    tag.seen = seen(tag.word);
  }
  if (!check_.is_none() && !nb::cast<bool>(check_())) return false;
  checked_in_ = call;
  return true;
}

}  // namespace flatparams
