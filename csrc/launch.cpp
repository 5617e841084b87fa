// Runs the passes of a prepared call across threads.
#include <algorithm>

#include "descent.h"

namespace flatparams {
namespace {

constexpr int64_t kWorkPerTask = 1 << 10;
// In elements. A model of this size stays in cache from pass to pass, and going across it costs less for each segment.
constexpr int64_t kAlwaysCached = 1 << 19;

}  // namespace

const Pass* Call::pass_of(size_t segment, size_t pass) const {
  const Kernel* kernel = rows_[row_of_[segment]].kernel;
  return pass < kernel->passes.size() && kernel->passes[pass].function ? &kernel->passes[pass] : nullptr;
}

void Call::run_tasks(size_t pass, size_t begin, size_t end) {
  const double* totals = reduced.data() + binding_.size_ * slots;
  for (size_t i = begin; i < end; ++i) {
    // Every other pass goes backwards, and so starts with what the last one left in cache.
    size_t t = pass % 2 ? end - 1 - (i - begin) : i;
    const Binding::Task& task = binding_.tasks_[t];
    const Pass* code = pass_of(task.segment, pass);
    if (!code || (!code->cost && task.start)) continue;
    code->function(frame_.data(), record(task.segment), task.start, task.count, partials_.data() + t * slots,
                   reduced.data() + task.segment * slots, totals);
  }
  fence();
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
      else accumulate(whole, part, reduction);
      // A returned value that is the same for every segment is read from the last row too.
      totals[slot] = slot < binding_.totals_ ? totals[slot] + part : whole;
    }
  }
}

// One pass, with the tasks of all segments shared among the threads.
void Call::run_across(size_t pass) {
  const std::vector<Binding::Task>& tasks = binding_.tasks_;
  partials_.resize(tasks.size() * slots);
  work_.resize(tasks.size() + 1);
  int64_t stacked = binding_.frame_[kMembers];
  int64_t work = 0;
  for (size_t t = 0; t < tasks.size(); ++t) {
    const Pass* code = pass_of(tasks[t].segment, pass);
    work += code && code->cost ? kWorkPerTask + tasks[t].count * (code->cost + 4 * stacked) : 0;
    if (work_[t + 1] != work) work_[t + 1] = work;
  }
  threaded_ = work >= 2 * kWorkPerThread;
  if (!threaded_) {
    run_tasks(pass, 0, tasks.size());
  } else {
    int available = host.threads();
    nb::gil_scoped_release unlocked;
    in_team(available, work / kWorkPerThread, [&](int64_t thread, int64_t threads) {
      // Equal, contiguous shares keep each thread on the data that its cache held in the last call.
      auto edge = [&](int64_t of) -> size_t {
        if (of >= threads) return tasks.size();
        return std::lower_bound(work_.begin(), work_.end(), work / threads * of) - work_.begin();
      };
      run_tasks(pass, edge(thread), edge(thread + 1));
    });
  }
  if (slots) combine(pass);
}

// No total may lie between these passes.
void Call::run(size_t first, size_t last) {
  auto bound = [](const Kernel& kernel, size_t pass) { return kernel.bounds[std::min(pass, kernel.passes.size())]; };
  bool deep = false;
  for (const Row& row : rows_) {
    int loops = 0;
    for (size_t i = bound(*row.kernel, first); i < bound(*row.kernel, last); ++i) {
      const Sweep& sweep = row.kernel->sweeps[i];
      deep |= sweep.count >= 0 || ((loops += sweep.code.cost > 0) > 1 && binding_.elements_ > kAlwaysCached);
    }
  }
  if (!deep) {
    for (size_t pass = first; pass < last; ++pass) run_across(pass);
    return;
  }
  if (!kept_scratch_) {
    int64_t bytes = 0;
    for (int32_t row : row_of_) bytes += rows_[row].kernel->kept_bytes;
    if (bytes) kept_scratch_ = kept_.reserve(bytes);
  }
  Descent descent(frame_.data(), reduced.data(), binding_.size_, slots);
  char* kept = kept_scratch_;
  for (size_t s = 0; s < binding_.size_; ++s) {
    const Kernel& kernel = *rows_[row_of_[s]].kernel;
    descent.add(s, record(s), kernel, bound(kernel, first), bound(kernel, last), kept);
    kept += kernel.kept_bytes;
  }
  descent.run(binding_.totals_);
}

void Call::launch_all() {
  for (size_t first = 0, last; first < passes; first = last) {
    last = passes;
    for (size_t ready : binding_.ready_)
      if (ready > first) last = std::min(last, ready);
    run(first, last);
  }
}

void Call::sweep(const std::vector<size_t>& segments, size_t first, size_t last, const Addresses& scratch) {
  Descent descent(frame_.data(), reduced.data(), binding_.size_, slots, &scratch);
  for (size_t segment : segments) {
    const Kernel& kernel = *rows_.at(row_of_.at(segment)).kernel;
    if (first > last || last > kernel.sweeps.size()) throw nb::index_error("the kernel has no such sweeps");
    for (size_t i = first; i < last; ++i)
      for (const Route& route : kernel.sweeps[i].routes)
        if (route.scratch >= int64_t(scratch.size())) throw nb::index_error("one address per array of scratch");
    descent.add(segment, record(segment), kernel, first, last, nullptr);
  }
  descent.run(binding_.totals_);
}

}  // namespace flatparams
