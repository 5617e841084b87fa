// Reads a tensor's sizes and address straight from torch's objects: 8 ns, where DLPack takes 55.
//
// Nothing about those objects is assumed. Their fields are found at import, by looking for known values in tensors made
// for the purpose. That search reads through the system, so a wrong guess cannot fault. If a field is not found, or a
// private name that the search uses is gone, or FLATPARAMS_SHORTCUT is 0, there is no shortcut and DLPack reads all.
// The fields that say what kind of tensor and memory it is are never interpreted: they must equal those of a tensor
// that DLPack has vouched for.
#pragma once

#include "forms.h"

namespace flatparams {

class Reader;

class Shortcut {
 public:
  void calibrate(nb::module_ torch);
  bool usable() const { return usable_; }

  // The address of a tensor of a trusted type, if it surely fits `form`. Otherwise zero, and DLPack must decide.
  uintptr_t locate(PyObject* tensor, const Form& form, const int64_t* shape) const {
    if (!usable_ || form.ndim > kInlineDimensions) return 0;
    const Word *body = body_of(tensor), *sizes = body + sizes_, *storage = storage_of(body);
    if (!storage || sizes[kDimensions] != form.ndim) return 0;
    Kind kind = kind_of(body, form);
    if (!(kinds_[form.kind] == kind) && !find(kind, form)) return 0;
    Word differs = 0;
    for (int d = 0; d < form.ndim; ++d)
      differs |= (sizes[kSizes + d] ^ shape[d]) | (shape[d] > 1 ? sizes[kStrides + d] ^ shape[form.ndim + d] : 0);
    Word offset = sizes[kOffset] * form.itemsize;
    return differs || !storage[data_] || offset + form.reach > storage[bytes_] ? 0 : storage[data_] + offset;
  }

  // Counts a write to a tensor, unless that takes torch's own function.
  bool bump(PyObject* tensor) const {
    uint32_t* writes = version(tensor);
    if (writes) __atomic_add_fetch(writes, 1, __ATOMIC_RELAXED);
    return writes;
  }

  // A tensor's count of writes, or null if reading it takes torch's own function.
  uint32_t* version(PyObject* tensor) const {
    char* counter = usable_ && host.trusts(tensor) ? reinterpret_cast<char*>(body_of(tensor)[counter_]) : nullptr;
    return counter ? reinterpret_cast<uint32_t*>(counter) + version_ : nullptr;
  }

  // Brings a tensor's objects into the cache. Each is found through the one before, so this goes in two stages.
  void prefetch_body(PyObject* tensor) const {
    if (!usable_ || !host.trusts(tensor)) return;
    for (int word : {storage_, sizes_ + kSizes, sizes_ + kKeys}) __builtin_prefetch(body_of(tensor) + word);
  }
  void prefetch_parts(PyObject* tensor, bool autograd) const {
    if (!usable_ || !host.trusts(tensor)) return;
    // The autograd record follows the storage. If it does not, a useless hint does no harm.
    const Word* part = reinterpret_cast<const Word*>(body_of(tensor)[storage_ + autograd]);
    __builtin_prefetch(part + data_);
    __builtin_prefetch(part + bytes_);
  }

  // Call this when DLPack has found that the tensor fits `form` and lies at `address`.
  void vouch(PyObject* tensor, const Form& form, uintptr_t address);

 private:
  using Word = int64_t;
  static constexpr int kInlineDimensions = 5;
  // Words of a c10::TensorImpl, counted from its number of dimensions.
  enum { kDimensions, kSizes, kStrides = kSizes + kInlineDimensions, kOffset = kStrides + kInlineDimensions, kNumel, kFlags, kKeys };

  struct Kind {
    // Dtype, device and flags; dispatch keys; and the storage's deleter, which marks copy-on-write memory.
    Word flags, keys, deleter;
    uint32_t dtype;
    int32_t device_type, device_index;
    bool operator==(const Kind& o) const {
      return flags == o.flags && keys == o.keys && deleter == o.deleter && dtype == o.dtype &&
             device_type == o.device_type && device_index == o.device_index;
    }
  };

  const Word* body_of(PyObject* tensor) const { return reinterpret_cast<const Word* const*>(tensor)[body_]; }
  const Word* storage_of(const Word* body) const { return reinterpret_cast<const Word*>(body[storage_]); }
  Kind kind_of(const Word* body, const Form& form) const {
    return {body[sizes_ + kFlags], body[sizes_ + kKeys], storage_of(body)[deleter_],
            form.dtype,            form.device_type,     form.device_index};
  }
  bool find(const Kind& kind, const Form& form) const;
  bool find_fields(const Reader& reader, nb::module_ torch);
  bool find_version(const Reader& reader, nb::handle probe);

  bool usable_ = false;
  int body_ = 0, storage_ = 0, sizes_ = 0, data_ = 0, deleter_ = 0, bytes_ = 0, counter_ = 0;  // in words
  int version_ = 0;                                                                       // in half words
  std::array<Kind, 256> kinds_{};
  size_t vouched_ = 0;
};

inline Shortcut shortcut;

// Tells autograd and autocast about writes.
class Versions {
 public:
  void bump(PyObject* tensor) {
    any_ = true;
    if (shortcut.bump(tensor)) return;
    if (!rest_.is_valid()) rest_ = nb::list();
    if (PyList_Append(rest_.ptr(), tensor)) throw nb::python_error();
  }
  void finish() {
    if (rest_.is_valid()) host.increment_version(rest_);
    if (any_) host.clear_autocast_cache();
  }

 private:
  nb::object rest_;
  bool any_ = false;
};

}  // namespace flatparams
