// A layout, as far as it can be checked against tensors.
#pragma once

#include <array>

#include "host.h"

namespace flatparams {

// Stored Indexes hold these values.
enum Access : uint8_t {
  kDirect,  // an ordinary tensor
  kShard,   // a DTensor, whose local tensor is ordinary
  kOpaque,  // sparse, or on a device without pointers: checked by Python, never dereferenced
};

// A tensor's sizes as torch lays them out: the number of dimensions, the sizes, the strides and the offset.
constexpr int kInlineDimensions = 5;
enum { kDimensions, kSizes, kStrides = kSizes + kInlineDimensions, kOffset = kStrides + kInlineDimensions, kSizeWords };

struct Form {
  // The words that a tensor must have, where `cared` has its bits set. None fits a form that only DLPack can check.
  alignas(32) std::array<int64_t, kSizeWords> words, cared;
  uint64_t type;  // type_of() its dtype and device
  int64_t itemsize, numel, bytes;
  int64_t reach;  // bytes from the first element to the end of the last
  Access access;
  std::vector<int64_t> shape, strides;
};

inline uint64_t type_of(uint32_t dtype, int32_t device_type, int32_t device_index) {
  return uint64_t(dtype) << 32 | uint64_t(uint16_t(device_type)) << 16 | uint16_t(device_index);
}

// A deep model has few different forms, and those stay in cache.
class Forms {
 public:
  // Each row is (access, dtype, itemsize, device type, device index, shape, strides).
  explicit Forms(nb::list rows);

  size_t size() const { return index_.size(); }
  const Form& operator[](size_t segment) const { return distinct_[index_[segment]]; }

 private:
  std::vector<Form> distinct_;
  std::vector<uint32_t> index_;
};

}  // namespace flatparams
