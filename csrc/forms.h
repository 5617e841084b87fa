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

struct Form {
  uint32_t dtype;
  int32_t device_type, device_index, ndim;
  uint32_t dims;  // where shape and strides start in Forms::dims
  Access access;
  uint8_t itemsize;
  mutable uint8_t kind;  // the shortcut's kind that fitted last
  int64_t numel, bytes;
  int64_t reach;  // bytes from the first element to the end of the last
};

struct Forms {
  // Each row is (access, dtype, itemsize, device type, device index, shape, strides).
  explicit Forms(nb::list rows);

  std::vector<Form> forms;
  std::vector<int64_t> dims;
};

}  // namespace flatparams
