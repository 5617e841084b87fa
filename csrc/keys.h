// Floating-point values as integers with the same order, and the vector loops that selection runs on them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "names.h"
#include "processor.h"

namespace flatparams {

// Named as torch's dtypes are.
NAMED_ENUM(Kind, int64_t, kFloat64, kFloat32, kBfloat16, kFloat16);

struct Part {
  int64_t address, base;
  Kind kind, base_kind;
  int64_t count;
};

template <class Key>
using Real = std::conditional_t<sizeof(Key) == 8, double, float>;
template <class Key>
constexpr Key kLargest = std::numeric_limits<Key>::max();

template <class To, class From>
INLINED To bits(const From& from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

INLINED float from_half(uint16_t half) {
  int32_t shifted = (half & 0x7FFF) << 13;
  int32_t normal = shifted + (shifted >= 0x1F << 23 ? 224 << 23 : 112 << 23);
  int32_t subnormal = bits<int32_t>(float(half & 0x3FF) * 0x1p-24f), tiny = -(shifted < 1 << 23);
  return bits<float>(uint32_t((subnormal & tiny) | (normal & ~tiny)) | uint32_t(half & 0x8000) << 16);
}

// A mapped file may hold its tensors at any address.
template <class T>
INLINED T element(int64_t address, int64_t index) {
  T value;
  std::memcpy(&value, reinterpret_cast<const char*>(address) + index * sizeof(T), sizeof(T));
  return value;
}

template <class R>
INLINED void decode(int64_t address, Kind kind, int64_t start, int count, R* __restrict out) {
  if (!address)
    for (int i = 0; i < count; ++i) out[i] = 0;
  else if (kind == kFloat32)
    for (int i = 0; i < count; ++i) out[i] = element<float>(address, start + i);
  else if (kind == kBfloat16)
    for (int i = 0; i < count; ++i) out[i] = bits<float>(uint32_t(element<uint16_t>(address, start + i)) << 16);
  else if (kind == kFloat16)
    for (int i = 0; i < count; ++i) out[i] = from_half(element<uint16_t>(address, start + i));
  else
    for (int i = 0; i < count; ++i) out[i] = R(element<double>(address, start + i));
}

// Turns a float's bits into its key, and back.
template <class Key>
INLINED Key flipped(Key key) {
  return key < 0 ? key ^ kLargest<Key> : key;
}

// The keys of at most `kRoom` elements. NaN is the largest value, and as a magnitude it counts as infinite.
template <int kRoom, class Key>
INLINED void keys_of(const Part& part, int64_t start, int count, bool magnitude, Key* __restrict keys) {
  const Key infinity = bits<Key>(std::numeric_limits<Real<Key>>::infinity());
  alignas(64) Real<Key> values[kRoom], base[kRoom];
  decode(part.address, part.kind, start, count, values);
  if (!magnitude) {
    for (int i = 0; i < count; ++i)
      keys[i] = (bits<Key>(values[i]) & kLargest<Key>) > infinity ? kLargest<Key> : flipped(bits<Key>(values[i]));
  } else if (!part.base) {
    for (int i = 0; i < count; ++i) keys[i] = std::min<Key>(bits<Key>(values[i]) & kLargest<Key>, infinity);
  } else {
    decode(part.base, part.base_kind, start, count, base);
    // Equal infinities are no distance apart.
    for (int i = 0; i < count; ++i)
      keys[i] = std::min<Key>(bits<Key>(values[i] - base[i]) & kLargest<Key>, infinity) & -Key(values[i] != base[i]);
  }
}

// The key of a rank among keys from `low` to `high`. In cache, halving the interval takes a fraction of the time of
// std::nth_element, since counting has no branches.
template <class Key>
VECTORIZED Key bisect(const Key* keys, int64_t count, int64_t rank, Key low, Key high) {
  using Unsigned = std::make_unsigned_t<Key>;
  constexpr int64_t kCountable = 1 << 30;
  while (low < high) {
    Key middle = low + Key((Unsigned(high) - Unsigned(low)) / 2);
    int64_t reached = 0;
    for (int64_t start = 0; start < count; start += kCountable) {
      Key some = 0;
      for (int64_t i = start, end = std::min(count, start + kCountable); i < end; ++i) some += keys[i] <= middle;
      reached += some;
    }
    if (reached >= rank) high = middle;
    else low = middle + 1;
  }
  return low;
}

}  // namespace flatparams
