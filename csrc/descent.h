// One run of sweeps over some segments, between two totals.
#pragma once

#include <cmath>

#include "call.h"

namespace flatparams {

// In bytes moved. Waking a thread costs about as much as moving this from cache.
constexpr int64_t kWorkPerThread = 192 << 10;

inline void accumulate(double& whole, double part, int reduction) {
  if (reduction == kSum) whole += part;
  else if (part > whole || std::isnan(part)) whole = part;
}

// Non-temporal stores are not ordered with the ones that tell other threads that this one is done.
inline void fence() {
#ifdef __x86_64__
  __builtin_ia32_sfence();
#endif
}

class Descent {
 public:
  // With `given`, Python holds the scratch.
  Descent(const int64_t* frame, double* reduced, size_t segments, size_t slots, const Addresses* given = nullptr)
      : frame_(frame), reduced_(reduced), totals_(reduced + segments * slots), slots_(slots), given_(given) {
    jobs_.reserve(segments);
  }

  // The kernel's sweeps from `first` up to `last`, on one segment.
  void add(size_t segment, int64_t* record, const Kernel& kernel, size_t first, size_t last, char* kept);
  // The first `totals` slots are summed over the segments.
  void run(int totals);

 private:
  struct Job {
    size_t segment;
    int64_t* record;
    const Kernel* kernel;
    const Sweep* sweeps;
    size_t steps;
    char* kept;
    char* passing = nullptr;  // the scratch that ends with this run, then at `spare` each strand's partial results
    int64_t spare = 0, bytes = 0, offset = 0, member = 0, work = 0;
    int64_t largest = 0;  // the elements of its longest sweep that has several strands
    bool alone = true, revisits = false;  // the latter: whether it passes over its elements more than once

    int64_t count(const Sweep& sweep) const { return sweep.count < 0 ? record[kCount] : sweep.count; }
  };
  char* array(const Job& job, const Route& route) const;
  // `own` is the thread's memory: a tile for each route, a record, and the scratch of a job that it runs alone.
  void run_strand(const Job& job, const Sweep& sweep, int64_t strand, char* spare, char* own) const;
  void run_strands(const Job& job, size_t step, int64_t first, int64_t last, char* own) const;
  int64_t spare_bytes(const Job& job, const Sweep& sweep) const;
  void combine(const Job& job, size_t step) const;
  void run_alone(Job job, char* own) const;
  void run_wave(const Job* const* begin, const Job* const* end, int64_t thread, int64_t threads, char* own) const;

  const int64_t* frame_;
  double *reduced_, *totals_;
  size_t slots_, routes_ = 0;
  const Addresses* given_;
  int64_t tiles_bytes_ = 0;
  std::vector<Job> jobs_;
};

}  // namespace flatparams
