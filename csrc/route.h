// Kernels walk all their operands in step. A route moves a tile between such a walk and an array in another order,
// which is how broadcasts, transposes and reductions along axes need no code of their own for each shape.
#pragma once

#include <cstdint>
#include <vector>

#include "names.h"
#include "shuffle.h"

namespace flatparams {

NAMED_ENUM(Move, int, kRead, kWrite, kAdd, kMaximize);

struct Route {
  struct Axis {
    int64_t size, stride, inner;  // `inner`: the elements of the walk in one step along it
  };

  // `sizes` is empty if the array lies in step with the walk. Offsets and strides count elements.
  Route(int move, int operand, int scratch, int itemsize, int64_t offset, const std::vector<int64_t>& sizes,
        const std::vector<int64_t>& strides, int64_t outputs, int64_t slab);

  bool reduces() const { return move >= kAdd; }
  // Whether several strands reduce into the same outputs.
  bool shared() const { return reduces() && !slab; }
  // Moves the walk's elements from `start` on between `tile` and `array`.
  void carry(char* array, char* tile, int64_t start, int64_t count) const;
  // Sets outputs to the reduction's identity.
  void clear(char* array, int64_t count) const;
  // Reduces `part`, a whole array of outputs, into `array`.
  void merge(char* array, char* part) const;

  int move, operand, scratch, itemsize;  // one of `operand` and `scratch` is negative
  int64_t offset;
  std::vector<Axis> axes;
  int64_t outputs;  // of a reduction
  int64_t slab;     // the elements of the walk that have an equal share of those to themselves, or zero
  Shuffle shuffle;  // for whole steps along the first axis, if those are short
};

}  // namespace flatparams
