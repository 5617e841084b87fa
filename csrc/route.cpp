#include "route.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <set>
#include <stdexcept>

#include "processor.h"

namespace flatparams {
namespace {

// Along fewer elements than this, a loop costs more than a strided access along another axis.
constexpr int64_t kShortLine = 8;
// In elements: the longest period that is shuffled, and the fewest periods that repay the planning.
constexpr int64_t kLongestPeriod = 64, kFewestPeriods = 32;

// A maximum keeps NaN.
template <int kMove, class T>
INLINED void absorb(T& into, T x) {
  if constexpr (kMove == kAdd) into += x;
  else if constexpr (kMove == kMaximize) into = (x > into) | (x != x) ? x : into;
  else into = x;
}

template <int kMove, class T>
INLINED void in_step(T* __restrict into, const T* __restrict from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) absorb<kMove>(into[i], from[i]);
}

template <int kMove, class T>
INLINED void collapse(T& into, T* tile, int64_t count) {
  for (; count > kShortLine; count -= count / 2) in_step<kMove>(tile, tile + (count - count / 2), count / 2);
  T whole = tile[0];
  for (int64_t i = 1; i < count; ++i) absorb<kMove>(whole, tile[i]);
  absorb<kMove>(into, whole);
}

struct Side {
  int64_t size, stride, step;  // in the array, and in the tile
};

template <int kMove, class T>
INLINED void move_box(T* array, T* tile, Side a, Side b, Side line) {
  if (line.size < kShortLine) {
    if (b.size > line.size) std::swap(b, line);
    if (line.size < 2 * kShortLine && a.size > line.size) std::swap(a, line);
  }
#define EACH_LINE(body)                                                            \
  for (int64_t i = 0; i < a.size; ++i)                                             \
    for (int64_t j = 0; j < b.size; ++j) {                                         \
      T* __restrict far = array + i * a.stride + j * b.stride;                     \
      T* __restrict near = tile + i * a.step + j * b.step;                         \
      body;                                                                        \
    }
  if (line.step == 1 && line.stride == 1) {
    EACH_LINE((kMove == kRead ? in_step<kMove>(near, far, line.size) : in_step<kMove>(far, near, line.size)));
  } else if (line.step == 1 && line.stride == 0 && kMove != kWrite) {
    if constexpr (kMove == kRead) {
      EACH_LINE(std::fill_n(near, line.size, *far));
    } else if constexpr (kMove != kWrite) {
      EACH_LINE(collapse<kMove>(*far, near, line.size));
    }
  } else if constexpr (kMove == kRead) {
    EACH_LINE(_Pragma("GCC unroll 4") for (int64_t k = 0; k < line.size; ++k) near[k * line.step] = far[k * line.stride]);
  } else {
    EACH_LINE(_Pragma("GCC unroll 4") for (int64_t k = 0; k < line.size; ++k)
                  absorb<kMove>(far[k * line.stride], near[k * line.step]));
  }
#undef EACH_LINE
}

// Covers a stretch of the walk with boxes along the last three axes.
template <int kMove, class T>
INLINED void move_stretch(const Route::Axis* axes, size_t rank, char* array, char* tile, int64_t start, int64_t count) {
  for (int64_t done = 0; done < count;) {
    int64_t rest = start + done, offset = 0, left = count - done, taken = 0;
    Side sides[3] = {{1, 0, 0}, {1, 0, 0}, {1, 0, 0}};
    for (size_t at = 0; at < rank; ++at) {
      const Route::Axis& axis = axes[at];
      int64_t index = rest < axis.inner ? 0 : rest / axis.inner, size = axis.size;
      rest -= index * axis.inner;
      offset += index * axis.stride;
      if (!taken) {
        if (at + 3 < rank || rest || left < axis.inner) continue;
        size = std::min(size - index, left / axis.inner);
        taken = size * axis.inner;
      }
      sides[at + 3 - rank] = {size, axis.stride, axis.inner};
    }
    move_box<kMove>(reinterpret_cast<T*>(array) + offset, reinterpret_cast<T*>(tile) + done, sides[0], sides[1],
                    sides[2]);
    done += taken;
  }
}

VECTORIZED void move_any(int move, int itemsize, const Route::Axis* axes, size_t rank, char* array, char* tile,
                           int64_t start, int64_t count) {
#define CASE(kMove, T) \
  if (move == kMove && itemsize == sizeof(T)) return move_stretch<kMove, T>(axes, rank, array, tile, start, count)
  CASE(kRead, uint32_t);
  CASE(kAdd, float);
  CASE(kRead, uint64_t);
  CASE(kRead, uint16_t);
  CASE(kRead, uint8_t);
  CASE(kWrite, uint64_t);
  CASE(kWrite, uint32_t);
  CASE(kWrite, uint16_t);
  CASE(kWrite, uint8_t);
  CASE(kAdd, double);
  CASE(kMaximize, float);
  CASE(kMaximize, double);
#undef CASE
}

}  // namespace

Route::Route(int move, int operand, int scratch, int itemsize, int64_t offset, const std::vector<int64_t>& sizes,
             const std::vector<int64_t>& strides, int64_t outputs, int64_t slab)
    : move(move), operand(operand), scratch(scratch), itemsize(itemsize), offset(offset), axes(sizes.size()),
      outputs(outputs), slab(slab) {
  if (sizes.size() != strides.size()) throw std::invalid_argument("one stride per size");
  if (reduces() && sizes.empty()) throw std::invalid_argument("a reduction needs sizes");
  int64_t inner = 1;
  for (size_t at = sizes.size(); at--; inner *= sizes[at]) axes[at] = {sizes[at], strides[at], inner};
  if (itemsize != sizeof(float) || move == kWrite || axes.size() < 2 || axes.back().size >= kShortLine) return;
  auto [periods, stride, period] = axes[0];
  if (periods < kFewestPeriods || period > kLongestPeriod || stride < 1 || stride > period) return;
  std::vector<int64_t> places(period);
  for (int64_t i = 0; i < period; ++i)
    for (size_t at = 1; at < axes.size(); ++at) places[i] += i / axes[at].inner % axes[at].size * axes[at].stride;
  std::set<int64_t> met(places.begin(), places.end());
  if (int64_t(met.size()) == stride && *met.rbegin() == stride - 1) shuffle = Shuffle(move, places, stride);
}

void Route::carry(char* array, char* tile, int64_t start, int64_t count) const {
  if (shuffle.lanes) {
    int64_t period = axes[0].inner, first = (start + period - 1) / period, head = first * period - start;
    if (int64_t blocks = (count - head) / (period * shuffle.lanes); blocks > 0) {
      move_any(move, itemsize, axes.data(), axes.size(), array, tile, start, head);
      shuffle.carry(array + first * axes[0].stride * itemsize, tile + head * itemsize, blocks);
      int64_t done = head + blocks * shuffle.lanes * period;
      tile += done * itemsize, start += done, count -= done;
    }
  }
  move_any(move, itemsize, axes.data(), axes.size(), array, tile, start, count);
}

void Route::clear(char* array, int64_t count) const {
  if (move == kAdd) std::memset(array, 0, count * itemsize);
  else if (itemsize == 4) std::fill_n(reinterpret_cast<float*>(array), count, -std::numeric_limits<float>::infinity());
  else std::fill_n(reinterpret_cast<double*>(array), count, -std::numeric_limits<double>::infinity());
}

void Route::merge(char* array, char* part) const {
  Axis all{outputs, 1, 1};
  move_any(move, itemsize, &all, 1, array, part, 0, outputs);
}

}  // namespace flatparams
