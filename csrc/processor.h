// How the runtime's own loops use a processor: its vector instructions, and torch's threads.
#pragma once

#include "host.h"

#ifdef _OPENMP
#include <omp.h>
#endif

// One build serves every x86-64, so the loader picks among copies of each hot loop. All give the same results.
#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12 && !defined(__clang__) && !defined(__SANITIZE_ADDRESS__)
#define VECTORIZED __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define VECTORIZED
#endif
#define INLINED __attribute__((always_inline)) inline

namespace flatparams {

// Calls `share(thread, threads)` on each of torch's `available` threads. The first `threads`, at most `wanted`, are to
// work. The team always has torch's size, since OpenMP ends and restarts threads when that changes.
template <class Share>
void in_team([[maybe_unused]] int available, [[maybe_unused]] int64_t wanted, Share share) {
#ifdef _OPENMP
  // OpenMP would allocate a team of one anew each time, which after a backward pass makes malloc tidy its whole heap.
  if (available > 1) {
#pragma omp parallel num_threads(available)
    share(omp_get_thread_num(), std::min<int64_t>(omp_get_num_threads(), wanted));
    return;
  }
#endif
  share(0, 1);
}

}  // namespace flatparams
