#include "shortcut.h"

#include <algorithm>

using namespace nb::literals;

namespace flatparams {
namespace {

// Where these words first follow each other, among `count` words.
int position(const void* object, int count, std::initializer_list<int64_t> wanted) {
  const int64_t* words = static_cast<const int64_t*>(object);
  for (int at = 0; at + int(wanted.size()) <= count; ++at)
    if (std::equal(wanted.begin(), wanted.end(), words + at, [](int64_t a, int64_t b) { return a == b; })) return at;
  throw std::out_of_range("no such field");
}

int64_t number(nb::handle value) { return nb::cast<int64_t>(value); }

}  // namespace

bool Shortcut::find_fields(nb::module_ torch) {
  auto fresh = [&](const char* device) { return torch.attr("empty")(999, "dtype"_a = torch.attr("int32"), "device"_a = device); };
  nb::object memory = fresh("cpu"), storage = memory.attr("untyped_storage")();
  nb::object probe = memory.attr("as_strided")(nb::make_tuple(2, 3, 4, 5, 6), nb::make_tuple(11, 13, 17, 19, 23), 7);
  body_ = position(probe.ptr(), Py_TYPE(probe.ptr())->tp_basicsize / sizeof(Word), {number(probe.attr("_cdata"))});
  const Word* body = body_of(probe.ptr());
  storage_ = position(body, 8, {number(storage.attr("_cdata"))});
  sizes_ = position(body, 26, {5, 2, 3, 4, 5, 6, 11, 13, 17, 19, 23, 7, 720});
  const Word* fields = storage_of(body);
  data_ = position(fields, 8, {number(storage.attr("data_ptr")())});
  bytes_ = position(fields, 12, {number(storage.attr("nbytes")())});

  // The deleter is the first word after the address that a lazy clone changes, and that the clone's storage has too.
  std::vector<Word> before(fields, fields + bytes_);
  nb::object clone = torch.attr("_lazy_clone")(memory), other = torch.attr("_lazy_clone")(fresh("cpu"));
  const Word* others = storage_of(body_of(other.ptr()));
  for (deleter_ = data_ + 1; deleter_ < bytes_; ++deleter_)
    if (fields[deleter_] != before[deleter_] && fields[deleter_] == others[deleter_]) break;

  // The dtype and the device lead the flags, where no padding can make them differ by chance.
  auto word = [&](nb::object tensor, int field) { return body_of(tensor.ptr())[sizes_ + field]; };
  auto type = [&](nb::object tensor) { return word(tensor, kFlags) & 0xFFFFFFFF; };
  return deleter_ < bytes_ && find_version(fresh("cpu")) && type(memory) == type(probe) && word(memory, kKeys) == word(probe, kKeys) &&
         type(memory.attr("view")(torch.attr("float32"))) != type(memory) && type(fresh("meta")) != type(memory) &&
         word(memory.attr("_neg_view")(), kKeys) != word(memory, kKeys);
}

// The version counter is what a tensor shares with its detach(), and not with its `.data`.
bool Shortcut::find_version(nb::handle probe) {
  constexpr uint32_t kWrites = 37;
  nb::object detached = probe.attr("detach")(), data = probe.attr("data");
  const Word *own = body_of(probe.ptr()), *same = body_of(detached.ptr()), *other = body_of(data.ptr());
  for (counter_ = storage_ + 1; counter_ < sizes_; ++counter_)
    if (own[counter_] && other[counter_] && own[counter_] == same[counter_] && own[counter_] != other[counter_]) break;
  if (counter_ == sizes_) return false;
  const uint32_t* fields = reinterpret_cast<const uint32_t*>(own[counter_]);
  for (int64_t count = number(probe.attr("_version")); count < kWrites; ++count) host.increment_version(nb::make_tuple(probe));
  for (version_ = 0; version_ < 6 && fields[version_] != kWrites;) ++version_;
  host.increment_version(nb::make_tuple(probe));
  return version_ < 6 && fields[version_] == kWrites + 1;
}

void Shortcut::calibrate(nb::module_ torch) {
  // Inference tensors have no version counter to find.
  nb::object mode = torch.attr("inference_mode")(false);
  mode.attr("__enter__")();
  try {
    usable_ = find_fields(torch);
  } catch (const std::exception&) {
    usable_ = false;
  }
  mode.attr("__exit__")(nb::none(), nb::none(), nb::none());
}

bool Shortcut::find(const Kind& kind, const Form& form) const {
  auto end = kinds_.begin() + std::min(vouched_, kinds_.size()), found = std::find(kinds_.begin(), end, kind);
  if (found != end) form.kind = uint8_t(found - kinds_.begin());
  return found != end;
}

void Shortcut::vouch(PyObject* tensor, const Form& form, uintptr_t address) {
  if (!usable_) return;
  const Word *body = body_of(tensor), *storage = storage_of(body);
  if (!storage || uintptr_t(storage[data_] + body[sizes_ + kOffset] * form.itemsize) != address) return;
  Kind kind = kind_of(body, form);
  if (!find(kind, form)) kinds_[vouched_++ % kinds_.size()] = kind;
}

}  // namespace flatparams
