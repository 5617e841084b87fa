// What the runtime knows of compiled code.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "names.h"
#include "route.h"

namespace flatparams {

NAMED_ENUM(Reduction, int, kSum, kMax);

// Reductions add up blocks of this size in order, so their results do not depend on the thread count.
constexpr int64_t kBlock = 16384;

using PassFunction = void (*)(const int64_t* frame, const int64_t* record, int64_t start, int64_t count,
                              double* partials, const double* reduced, const double* totals);

struct Pass {
  PassFunction function;  // null where another engine runs it
  int64_t cost;           // work per element, roughly in bytes moved; zero if it has no element loop
  std::vector<std::pair<int, int>> reductions;  // (slot, Reduction)
};

// A pass over arrays that need not have the segment's shape. The code's operands are the routes.
struct Sweep {
  Pass code;
  int64_t count = -1;  // negative if the code takes the segment's own record, and so has no routes
  int64_t origin = 0;
  int64_t strand = kBlock;  // the elements that one thread takes at a time
  // How many sweeps from this one on a strand goes through at once, or zero if an earlier one counts this one.
  size_t chain = 1;
  bool by_rows = false;  // whether the code follows the routes by itself, along their last two axes
  std::vector<Route> routes = {};
  // Every other chain takes its strands backwards, and so starts with what the last one left in cache.
  bool backwards = false;

  int64_t strands(int64_t elements) const { return code.cost && elements > strand ? (elements - 1) / strand + 1 : 1; }
};

// An array that sweeps hand on. Offsets and sizes are in bytes.
struct Scratch {
  int64_t bytes;
  bool kept;  // whether a later pass reads it
  int64_t offset = 0;
};

struct Kernel {
  int64_t id;
  std::vector<Pass> passes;
  uint64_t uses, writes;  // one bit per operand
  int slots;
  bool returns;

  // Pass i is the sweeps from bounds[i] up to bounds[i + 1]. Python runs those past the last bound.
  std::vector<Sweep> sweeps = {};
  std::vector<size_t> bounds = {};
  std::vector<Scratch> scratch = {};
  int64_t kept_bytes = 0, passing_bytes = 0;

  // Makes each pass one sweep over the segment.
  void sweep_plainly();
  void follow(std::vector<Sweep> sweeps, std::vector<size_t> bounds, std::vector<Scratch> scratch);
};

}  // namespace flatparams
