// Reads a tensor's sizes and address straight from torch's objects: several times faster than DLPack.
//
// Nothing about those objects is assumed. Their fields are found at import, by looking for known values in tensors made
// for the purpose. That search reads through the system, so a wrong guess cannot fault. If a field is not found, or a
// private name that the search uses is gone, or FLATPARAMS_SHORTCUT is 0, there is no shortcut and DLPack reads all.
// The fields that say what kind of tensor and memory it is are never interpreted: they must equal those of a tensor
// that DLPack has vouched for.
#pragma once

#include <string>

#include "forms.h"

namespace flatparams {

class Reader;

class Shortcut {
 public:
  void calibrate(nb::module_ torch);
  bool usable() const { return usable_; }

  // Tensors go through these in runs. Their objects have mostly left the cache, and each is found through the one
  // before, so a run takes each hop together.
  static constexpr size_t kRun = 64;

  // Each tensor's address if it surely fits its form, which starts at `first`. Otherwise zero, and DLPack must decide.
  // `kinds` remembers the kind that each had last.
  void locate(PyObject* const* tensors, size_t count, const Forms& forms, size_t first, uint8_t* kinds,
              uintptr_t* addresses) const;
  // A new reference to each tensor's `.grad`, or null if that takes torch's own function.
  void gradients(PyObject* const* tensors, size_t count, PyObject** found) const;

  // For each leaf, a byte that says whether it requires grad.
  std::string trained(PyObject* const* leaves, size_t count) const;

  // A tensor's count of writes, or null if reading it takes torch's own function.
  uint32_t* version(PyObject* tensor) const {
    char* counter = usable_ && host.trusts(tensor) ? reinterpret_cast<char*>(body_of(tensor)[counter_]) : nullptr;
    return counter ? reinterpret_cast<uint32_t*>(counter) + version_ : nullptr;
  }

  // Call this when DLPack has found that the tensor fits `form` and lies at `address`.
  void vouch(PyObject* tensor, const Form& form, uintptr_t address);

 private:
  using Word = int64_t;
  // Further words of a c10::TensorImpl, counted from its number of dimensions.
  enum { kNumel = kSizeWords, kFlags, kKeys };

  struct Kind {
    // Dtype, device and flags; dispatch keys; and the storage's deleter, which marks copy-on-write memory.
    Word flags, keys, deleter;
    uint64_t type;
    bool operator==(const Kind& o) const {
      return !((flags ^ o.flags) | (keys ^ o.keys) | (deleter ^ o.deleter) | (type ^ o.type));
    }
  };

  const Word* body_of(PyObject* tensor) const { return reinterpret_cast<const Word* const*>(tensor)[body_]; }
  const Word* storage_of(const Word* body) const { return reinterpret_cast<const Word*>(body[storage_]); }
  Kind kind_of(const Word* body, const Form& form) const {
    return {body[sizes_ + kFlags], body[sizes_ + kKeys], storage_of(body)[deleter_], form.type};
  }
  bool find(const Word* body, const Form& form, uint8_t& index) const;
  bool find_fields(const Reader& reader, nb::module_ torch);
  bool find_version(const Reader& reader, nb::handle probe);
  bool find_gradient(const Reader& reader, nb::module_ torch);
  bool find_trained(const Reader& reader, nb::module_ torch);

  bool usable_ = false;
  int body_ = 0, storage_ = 0, sizes_ = 0, data_ = 0, deleter_ = 0, bytes_ = 0, counter_ = 0;  // in words
  int version_ = 0;                                                                       // in half words
  int autograd_ = 0, grad_ = 0, wrapper_ = 0;                                             // in words
  int trained_ = 0;                                                                       // in bytes
  Word undefined_ = 0;                                                                    // the body of no gradient
  PyObject* getter_ = nullptr;                                                            // torch's own `Tensor.grad`
  std::array<Kind, 256> kinds_{};
  size_t vouched_ = 0;
};

inline Shortcut shortcut;

// Tells autograd and autocast about writes.
class Versions {
 public:
  // The tensor must live until finish().
  void bump(PyObject* tensor) {
    run_[size_++] = tensor;
    if (size_ == Shortcut::kRun) flush();
  }
  void finish() {
    flush();
    if (rest_.is_valid()) host.increment_version(rest_);
    if (any_) host.clear_autocast_cache();
  }

 private:
  void flush();

  PyObject* run_[Shortcut::kRun];
  size_t size_ = 0;
  nb::object rest_;
  bool any_ = false;
};

}  // namespace flatparams
