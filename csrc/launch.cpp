// Runs one pass of a prepared call across threads.
#include <algorithm>
#include <cmath>

#include "call.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace flatparams {
namespace {

// In bytes moved. Waking a thread costs about as much as moving this from cache.
constexpr int64_t kWorkPerThread = 192 << 10;
constexpr int64_t kWorkPerTask = 1 << 10;

}  // namespace

const Pass* Call::pass_of(size_t segment, size_t pass) const {
  const Kernel* kernel = rows_[row_of_[segment]].kernel;
  return pass < kernel->passes.size() && kernel->passes[pass].function ? &kernel->passes[pass] : nullptr;
}

void Call::run_tasks(size_t pass, size_t begin, size_t end) {
  const double* totals = reduced.data() + binding_.size_ * slots;
  for (size_t t = begin; t < end; ++t) {
    const Binding::Task& task = binding_.tasks_[t];
    const Pass* code = pass_of(task.segment, pass);
    if (!code || (!code->cost && task.start)) continue;
    code->function(frame_.data(), record(task.segment), task.start, task.count, partials_.data() + t * slots,
                   reduced.data() + task.segment * slots, totals);
  }
#ifdef __x86_64__
  // Non-temporal stores are not ordered with the ones that tell other threads that this one is done.
  __builtin_ia32_sfence();
#endif
}

void Call::combine(size_t pass) {
  double* totals = reduced.data() + binding_.size_ * slots;
  for (size_t t = 0; t < binding_.tasks_.size(); ++t) {
    const Binding::Task& task = binding_.tasks_[t];
    const Pass* code = pass_of(task.segment, pass);
    if (!code || (!code->cost && task.start)) continue;
    for (auto [slot, reduction] : code->reductions) {
      double part = partials_[t * slots + slot], &whole = reduced[task.segment * slots + slot];
      if (task.start == 0) whole = part;
      else if (reduction == kSum) whole += part;
      else if (part > whole || std::isnan(part)) whole = part;
      // A returned value that is the same for every segment is read from the last row too.
      totals[slot] = slot < binding_.totals_ ? totals[slot] + part : whole;
    }
  }
}

void Call::launch(size_t pass) {
  const std::vector<Binding::Task>& tasks = binding_.tasks_;
  partials_.resize(tasks.size() * slots);
  work_.resize(tasks.size() + 1);
  int64_t stacked = binding_.frame_[kMembers];
  for (size_t t = 0; t < tasks.size(); ++t) {
    const Pass* code = pass_of(tasks[t].segment, pass);
    work_[t + 1] = work_[t] + (code && code->cost ? kWorkPerTask + tasks[t].count * (code->cost + 4 * stacked) : 0);
  }
  int64_t work = work_.back();
  if (work < 2 * kWorkPerThread) {
    run_tasks(pass, 0, tasks.size());
  } else {
    [[maybe_unused]] int available = host.threads();
    nb::gil_scoped_release unlocked;
#ifdef _OPENMP
    // The team always has torch's size: OpenMP ends and restarts threads when that changes.
#pragma omp parallel num_threads(available) if (available > 1)
    {
      int64_t threads = std::min<int64_t>(omp_get_num_threads(), work / kWorkPerThread);
      // Equal, contiguous shares keep each thread on the data that its cache held in the last call.
      auto edge = [&](int64_t thread) -> size_t {
        if (thread >= threads) return tasks.size();
        return std::lower_bound(work_.begin(), work_.end(), work / threads * thread) - work_.begin();
      };
      run_tasks(pass, edge(omp_get_thread_num()), edge(omp_get_thread_num() + 1));
    }
#else
    run_tasks(pass, 0, tasks.size());
#endif
  }
  if (slots) combine(pass);
}

}  // namespace flatparams
