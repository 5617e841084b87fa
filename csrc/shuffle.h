// Rows shorter than a vector, such as those of 3 x 3 kernels, are broadcast and reduced by permuting whole vectors.
#pragma once

#include <cstdint>
#include <vector>

namespace flatparams {

// Moves 4-byte elements for a walk that repeats: each period of it meets the next `stride` elements of the array.
class Shuffle {
 public:
  Shuffle() = default;
  // `places` has, for each element of a period, its place among those of the array. All of them must occur.
  Shuffle(int move, const std::vector<int64_t>& places, int64_t stride);

  // `array` and `tile` are at the start of a period. A block is `lanes` periods.
  void carry(char* array, char* tile, int64_t blocks) const;

  int64_t lanes = 0;  // zero if this processor has no such instructions

  // Permutes two vectors of the source into those lanes of the target whose index is not negative.
  struct Step {
    int32_t index[16];
    int32_t target, first, second;  // where they start in a block
  };

 private:
  int move_ = 0;
  int64_t period_ = 0, stride_ = 0;
  std::vector<Step> steps_;
};

}  // namespace flatparams
