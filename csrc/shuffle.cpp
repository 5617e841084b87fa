#include "shuffle.h"

#include <algorithm>
#include <cstdlib>

#include "route.h"

namespace flatparams {
namespace {

using Steps = std::vector<Shuffle::Step>;

struct Side {
  float* begin;
  int64_t block;  // in elements
};

#if defined(__x86_64__) && !defined(__clang__)
int64_t host_lanes() {
  const char* given = std::getenv("FLATPARAMS_CPU");
  std::string_view forced = given ? given : "";
  if (forced.empty() && __builtin_cpu_supports("avx512f")) return 16;
  return forced != "baseline" && __builtin_cpu_supports("avx2") ? 8 : 0;
}

// A template cannot serve both widths: each function must be compiled for its own instructions.
#define SHUFFLE(name, isa, kLanes)                                                                                     \
  template <int kMove>                                                                                                 \
  __attribute__((target(isa))) void name(const Steps& steps, Side to, Side from, int64_t blocks) {                     \
    typedef float Values __attribute__((vector_size(4 * kLanes), aligned(1), may_alias));                              \
    typedef int32_t Indices __attribute__((vector_size(4 * kLanes), aligned(1), may_alias));                           \
    for (const Shuffle::Step& step : steps) {                                                                          \
      Indices index = *reinterpret_cast<const Indices*>(step.index);                                                   \
      float *target = to.begin + step.target, *first = from.begin + step.first, *second = from.begin + step.second;    \
      for (int64_t i = 0; i < blocks; ++i, target += to.block, first += from.block, second += from.block) {            \
        Values old = *reinterpret_cast<Values*>(target);                                                               \
        Values x = __builtin_shuffle(*reinterpret_cast<Values*>(first), *reinterpret_cast<Values*>(second), index);    \
        if (kMove == kAdd) x = old + x;                                                                                \
        if (kMove == kMaximize) x = x != x ? x : x > old ? x : old;                                                    \
        *reinterpret_cast<Values*>(target) = index < 0 ? old : x;                                                      \
      }                                                                                                                \
    }                                                                                                                  \
  }
SHUFFLE(wide, "avx512f", 16)
SHUFFLE(narrow, "avx2", 8)

template <int kMove, class... Arguments>
void with_lanes(int64_t lanes, const Arguments&... arguments) {
  (lanes == 16 ? wide<kMove> : narrow<kMove>)(arguments...);
}
#else
int64_t host_lanes() { return 0; }

template <int kMove, class... Arguments>
void with_lanes(int64_t, const Arguments&...) {}
#endif

}  // namespace

Shuffle::Shuffle(int move, const std::vector<int64_t>& places, int64_t stride)
    : lanes(host_lanes()), move_(move), period_(places.size()), stride_(stride) {
  int64_t period = period_, sources = lanes * (move == kRead ? stride : period);
  // For each element of a block's target: the elements of the source that go into it, in the walk's order.
  std::vector<std::vector<int64_t>> terms(lanes * (move == kRead ? period : stride));
  for (int64_t near = 0; near < lanes * period; ++near) {
    int64_t far = near / period * stride + places[near % period];
    if (move == kRead) terms[near].push_back(far);
    else terms[far].push_back(near);
  }
  for (auto vector = terms.begin(); vector != terms.end(); vector += lanes) {
    std::vector<size_t> done(lanes);
    auto next = [&](int64_t lane) { return done[lane] < vector[lane].size() ? vector[lane][done[lane]] : sources; };
    // The lowest source from `least` on that a lane needs next, or `sources`.
    auto lowest = [&](int64_t least) {
      int64_t found = sources;
      for (int64_t lane = 0; lane < lanes; ++lane)
        if (next(lane) >= least) found = std::min(found, next(lane));
      return found;
    };
    while (lowest(0) < sources) {
      Step& step = steps_.emplace_back();
      step.target = int32_t(vector - terms.begin());
      step.first = int32_t(std::min(lowest(0), sources - lanes));
      step.second = int32_t(std::min(lowest(step.first + lanes), sources - lanes));
      for (int64_t lane = 0; lane < lanes; ++lane) {
        uint64_t in_first = next(lane) - step.first, in_second = next(lane) - step.second, width = lanes;
        step.index[lane] = in_first < width ? int32_t(in_first) : in_second < width ? int32_t(width + in_second) : -1;
        done[lane] += step.index[lane] >= 0;
      }
    }
  }
}

void Shuffle::carry(char* array, char* tile, int64_t blocks) const {
  Side far{reinterpret_cast<float*>(array), lanes * stride_}, near{reinterpret_cast<float*>(tile), lanes * period_};
  if (move_ == kRead) with_lanes<kRead>(lanes, steps_, near, far, blocks);
  else if (move_ == kAdd) with_lanes<kAdd>(lanes, steps_, far, near, blocks);
  else with_lanes<kMaximize>(lanes, steps_, far, near, blocks);
}

}  // namespace flatparams
