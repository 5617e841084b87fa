#include "shortcut.h"

#include <unistd.h>

#include <algorithm>
#include <optional>
#include <stdexcept>

using namespace nb::literals;

namespace flatparams {

// Reads from addresses that are only guessed. A value goes through a pipe, which refuses what cannot be read.
class Reader {
 public:
  Reader() {
    if (pipe(ends_)) throw std::runtime_error("no pipe");
  }
  Reader(const Reader&) = delete;
  ~Reader() { close(ends_[0]), close(ends_[1]); }

  // An aligned value lies within one page, so the pipe takes all of it or nothing.
  template <class T>
  std::optional<T> peek(uintptr_t object, int index) const {
    T value;
    const void* address = reinterpret_cast<const void*>(object + index * sizeof value);
    if (object % sizeof value || write(ends_[1], address, sizeof value) != sizeof value) return {};
    if (read(ends_[0], &value, sizeof value) != sizeof value) throw std::runtime_error("the pipe lost a value");
    return value;
  }

  // Throws where nothing can be read.
  int64_t word(uintptr_t object, int index) const { return peek<int64_t>(object, index).value(); }

  // Where these words first follow each other, among `count` words. It reads no further than their end.
  int position(uintptr_t object, int count, std::initializer_list<int64_t> wanted) const {
    for (int at = 0; at + int(wanted.size()) <= count; ++at) {
      int next = at;
      if (std::all_of(wanted.begin(), wanted.end(), [&](int64_t value) { return word(object, next++) == value; }))
        return at;
    }
    throw std::out_of_range("no such field");
  }

 private:
  int ends_[2];
};

namespace {

int64_t number(nb::handle value) { return nb::cast<int64_t>(value); }
uintptr_t address_of(nb::handle object) { return reinterpret_cast<uintptr_t>(object.ptr()); }

}  // namespace

bool Shortcut::find_fields(const Reader& reader, nb::module_ torch) {
  auto fresh = [&](const char* device) {
    return torch.attr("empty")(999, "dtype"_a = torch.attr("int32"), "device"_a = device);
  };
  auto body = [&](nb::handle tensor) { return reader.word(address_of(tensor), body_); };
  nb::object memory = fresh("cpu"), storage = memory.attr("untyped_storage")();
  nb::object probe = memory.attr("as_strided")(nb::make_tuple(2, 3, 4, 5, 6), nb::make_tuple(11, 13, 17, 19, 23), 7);
  int words = Py_TYPE(probe.ptr())->tp_basicsize / sizeof(Word);
  body_ = reader.position(address_of(probe), words, {number(probe.attr("_cdata"))});
  storage_ = reader.position(body(probe), 8, {number(storage.attr("_cdata"))});
  sizes_ = reader.position(body(probe), 26, {5, 2, 3, 4, 5, 6, 11, 13, 17, 19, 23, 7, 720});
  Word fields = reader.word(body(probe), storage_);
  data_ = reader.position(fields, 8, {number(storage.attr("data_ptr")())});
  bytes_ = reader.position(fields, 12, {number(storage.attr("nbytes")())});

  // The deleter is the first word after the address that a lazy clone changes, and that the clone's storage has too.
  std::vector<Word> before;
  for (int at = 0; at < bytes_; ++at) before.push_back(reader.word(fields, at));
  nb::object clone = torch.attr("_lazy_clone")(memory), other = torch.attr("_lazy_clone")(fresh("cpu"));
  Word others = reader.word(body(other), storage_);
  for (deleter_ = data_ + 1; deleter_ < bytes_; ++deleter_) {
    Word now = reader.word(fields, deleter_);
    if (now != before[deleter_] && now == reader.word(others, deleter_)) break;
  }
  if (deleter_ >= bytes_ || !find_version(reader, fresh("cpu"))) return false;

  // The dtype and the device lead the flags, where no padding can make them differ by chance.
  auto type = [&](nb::handle tensor) { return reader.word(body(tensor), sizes_ + kFlags) & 0xFFFFFFFF; };
  auto keys = [&](nb::handle tensor) { return reader.word(body(tensor), sizes_ + kKeys); };
  return type(memory) == type(probe) && keys(memory) == keys(probe) &&
         type(memory.attr("view")(torch.attr("float32"))) != type(memory) && type(fresh("meta")) != type(memory) &&
         keys(memory.attr("_neg_view")()) != keys(memory);
}

// The version counter is what a tensor shares with its detach(), and not with its `.data`. It is a half word in there
// that counts exactly the writes that torch is told of.
bool Shortcut::find_version(const Reader& reader, nb::handle probe) {
  constexpr int kHalfWords = 6;
  nb::object detached = probe.attr("detach")(), data = probe.attr("data");
  auto candidate = [&](nb::handle tensor) { return reader.word(reader.word(address_of(tensor), body_), counter_); };
  auto counts = [&](uint32_t writes) {
    std::optional<uint32_t> before = reader.peek<uint32_t>(candidate(probe), version_);
    if (!before) return false;
    for (uint32_t i = 0; i < writes; ++i) host.increment_version(probe);
    return reader.peek<uint32_t>(candidate(probe), version_) == *before + writes;
  };
  for (counter_ = storage_ + 1; counter_ < sizes_; ++counter_) {
    if (candidate(probe) != candidate(detached) || candidate(probe) == candidate(data)) continue;
    for (version_ = 0; version_ < kHalfWords; ++version_)
      if (counts(1) && counts(37) && counts(0)) return true;
  }
  return false;
}

void Shortcut::calibrate(nb::module_ torch) {
  // Inference tensors have no version counter to find.
  nb::object mode = torch.attr("inference_mode")(false);
  mode.attr("__enter__")();
  try {
    usable_ = find_fields(Reader(), torch);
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
