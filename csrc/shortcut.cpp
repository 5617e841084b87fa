#include "shortcut.h"

#include <unistd.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <utility>

#include "processor.h"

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
template <class T>
T* pointer(int64_t word) { return reinterpret_cast<T*>(word); }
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

// A tensor's body leads to its autograd record, that to its gradient's body, and that to the Python object, if it has
// one yet. The body must keep that object alive, or it could not be handed out from here.
bool Shortcut::find_gradient(const Reader& reader, nb::module_ torch) {
  constexpr int kRecordWords = 12;
  auto fresh = [&] { return torch.attr("empty")(1, "dtype"_a = torch.attr("float32"), "device"_a = "cpu"); };
  nb::object leaf = fresh(), gradient = fresh();
  Word body = reader.word(address_of(leaf), body_), wanted = reader.word(address_of(gradient), body_);
  Word wrapper = address_of(gradient);
  autograd_ = storage_ + 1;
  if (reader.word(body, autograd_)) return false;
  leaf.attr("grad") = gradient;
  gradient.reset();
  Word record = reader.word(body, autograd_);
  grad_ = reader.position(record, kRecordWords, {wanted});
  wrapper_ = reader.position(wanted, sizes_, {wrapper});
  if (Word(address_of(nb::getattr(leaf, host.grad))) != wrapper) return false;
  leaf.attr("grad") = nb::none();
  undefined_ = reader.word(record, grad_);
  nb::handle getter = _PyType_Lookup(host.tensor_type, host.grad.ptr());
  if (getter && Py_IS_TYPE(getter.ptr(), &PyGetSetDescr_Type)) getter_ = getter.inc_ref().ptr();
  return undefined_ != wanted;
}

// The byte of the autograd record that follows a leaf's `requires_grad`.
bool Shortcut::find_trained(const Reader& reader, nb::module_ torch) {
  constexpr int kRecordBytes = 256;
  nb::object leaf = torch.attr("empty")(1, "dtype"_a = torch.attr("float32"), "device"_a = "cpu");
  auto follows = [&](bool value) {
    leaf.attr("requires_grad") = value;
    return reader.peek<uint8_t>(reader.word(reader.word(address_of(leaf), body_), autograd_), trained_) == value;
  };
  for (trained_ = 0; trained_ < kRecordBytes; ++trained_)
    if (follows(true) && follows(false) && follows(true)) return true;
  return false;
}

std::string Shortcut::trained(PyObject* const* leaves, size_t count) const {
  std::string flags(count, 0);
  const char* records[kRun];
  for (size_t first = 0; first < count; first += kRun) {
    size_t size = std::min(kRun, count - first);
    auto direct = [&](size_t i) { return usable_ && host.is_torchs(leaves[first + i]); };
    for (size_t i = 0; i < size; ++i) {
      records[i] = direct(i) ? pointer<char>(body_of(leaves[first + i])[autograd_]) : nullptr;
      if (records[i]) __builtin_prefetch(records[i] + trained_);
    }
    for (size_t i = 0; i < size; ++i)
      flags[first + i] = direct(i) ? records[i] && records[i][trained_]
                                   : nb::cast<bool>(nb::handle(leaves[first + i]).attr("requires_grad"));
  }
  return flags;
}

void Shortcut::calibrate(nb::module_ torch) {
  // Inference tensors have no version counter to find.
  nb::object mode = torch.attr("inference_mode")(false);
  mode.attr("__enter__")();
  try {
    usable_ = find_fields(Reader(), torch) && find_gradient(Reader(), torch) && find_trained(Reader(), torch);
  } catch (const std::exception&) {
    usable_ = false;
  }
  mode.attr("__exit__")(nb::none(), nb::none(), nb::none());
}

bool Shortcut::find(const Word* body, const Form& form, uint8_t& index) const {
  Kind kind = kind_of(body, form);
  auto end = kinds_.begin() + std::min(vouched_, kinds_.size()), found = std::find(kinds_.begin(), end, kind);
  if (found != end) index = uint8_t(found - kinds_.begin());
  return found != end;
}

VECTORIZED void Shortcut::locate(PyObject* const* tensors, size_t count, const Forms& forms, size_t first,
                                 uint8_t* __restrict kinds, uintptr_t* __restrict addresses) const {
  using Four = Word __attribute__((vector_size(32), aligned(8), may_alias));
  std::fill_n(addresses, count, 0);
  if (!usable_) return;
  const Word *bodies[kRun], *storages[kRun];
  for (size_t i = 0; i < count; ++i) {
    bodies[i] = host.trusts(tensors[i]) ? body_of(tensors[i]) : nullptr;
    if (!bodies[i]) continue;
    for (int word : {storage_, sizes_, sizes_ + kKeys / 2, sizes_ + kKeys}) __builtin_prefetch(bodies[i] + word);
  }
  for (size_t i = 0; i < count; ++i) {
    storages[i] = bodies[i] ? storage_of(bodies[i]) : nullptr;
    if (storages[i]) __builtin_prefetch(storages[i] + data_), __builtin_prefetch(storages[i] + bytes_);
  }
  for (size_t i = 0; i < count; ++i) {
    if (!storages[i]) continue;
    const Form& form = forms[first + i];
    const Word *sizes = bodies[i] + sizes_, *storage = storages[i];
    auto *has = reinterpret_cast<const Four*>(sizes), *words = reinterpret_cast<const Four*>(form.words.data()),
         *cared = reinterpret_cast<const Four*>(form.cared.data());
    Four differs{};
    for (int at = 0; at < kSizeWords / 4; ++at) differs |= (has[at] ^ words[at]) & cared[at];
    Word offset = sizes[kOffset] * form.itemsize, data = storage[data_];
    if ((differs[0] | differs[1] | differs[2] | differs[3]) || !data || offset + form.reach > storage[bytes_]) continue;
    // In a new table, a tensor is most often like the one before.
    Kind kind = kind_of(bodies[i], form);
    if (kinds_[kinds[i]] == kind || (i && kinds_[kinds[i] = kinds[i - 1]] == kind) || find(bodies[i], form, kinds[i]))
      addresses[i] = data + offset;
  }
}

void Shortcut::gradients(PyObject* const* tensors, size_t count, PyObject** found) const {
  auto unpatched = [&](PyTypeObject* type) {
    return type->tp_getattro == PyObject_GenericGetAttr && _PyType_Lookup(type, host.grad.ptr()) == getter_;
  };
  std::fill_n(found, count, nullptr);
  if (!usable_ || !unpatched(host.tensor_type) || !unpatched(host.parameter_type)) return;
  Word at[kRun];
  // Takes each from an object to the one in its word `from`, and fetches that one's word `next`.
  auto hop = [&](int from, int next) {
    for (size_t i = 0; i < count; ++i) {
      if (!at[i] || at[i] == undefined_) continue;
      at[i] = pointer<Word>(at[i])[from];
      __builtin_prefetch(pointer<void>(at[i] + next * sizeof(Word)));
    }
  };
  for (size_t i = 0; i < count; ++i) at[i] = host.is_torchs(tensors[i]) ? reinterpret_cast<Word>(tensors[i]) : 0;
  hop(body_, autograd_), hop(autograd_, grad_), hop(grad_, wrapper_), hop(wrapper_, 0);
  for (size_t i = 0; i < count; ++i)
    if (at[i]) found[i] = Py_NewRef(at[i] == undefined_ ? Py_None : pointer<PyObject>(at[i]));
}

void Versions::flush() {
  uint32_t* counters[Shortcut::kRun];
  size_t count = std::exchange(size_, 0);
  any_ |= count > 0;
  for (size_t i = 0; i < count; ++i) __builtin_prefetch(counters[i] = shortcut.version(run_[i]), 1);
  for (size_t i = 0; i < count; ++i)
    if (counters[i]) __atomic_add_fetch(counters[i], 1, __ATOMIC_RELAXED);
  for (size_t i = 0; i < count; ++i) {
    if (counters[i]) continue;
    if (!rest_.is_valid()) rest_ = nb::list();
    if (PyList_Append(rest_.ptr(), run_[i])) throw nb::python_error();
  }
}

void Shortcut::vouch(PyObject* tensor, const Form& form, uintptr_t address) {
  if (!usable_) return;
  const Word *body = body_of(tensor), *storage = storage_of(body);
  if (!storage || uintptr_t(storage[data_] + body[sizes_ + kOffset] * form.itemsize) != address) return;
  if (uint8_t known; !find(body, form, known)) kinds_[vouched_++ % kinds_.size()] = kind_of(body, form);
}

}  // namespace flatparams
