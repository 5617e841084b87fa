// Runs sweeps depth first: a segment goes through all of them while it is in cache.
#include "descent.h"

#include <algorithm>
#include <cmath>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace flatparams {
namespace {

// In elements. A few tiles of this size stay in the first-level cache, beside what streams through it.
constexpr int64_t kTile = 2048;
constexpr int64_t kTileBytes = kTile * sizeof(double) + 64;
// In elements: what a few operands may have for one core's cache to hold them.
constexpr int64_t kCached = 64 << 10;
// A thread takes a segment alone only if it has this many times as much to do, so that shares come out even.
constexpr int64_t kSegmentsPerShare = 8;
constexpr int64_t kWorkPerRoute = 4, kWorkPerSweep = 1 << 10;

int64_t padded(int64_t bytes) { return (bytes + 63) & ~int64_t(63); }

}  // namespace

void Kernel::sweep_plainly() {
  bounds = {0};
  for (const Pass& pass : passes) {
    if (pass.function) sweeps.push_back({pass});
    bounds.push_back(sweeps.size());
  }
}

void Kernel::follow(std::vector<Sweep> sweeps_, std::vector<size_t> bounds_, std::vector<Scratch> scratch_) {
  if (bounds_.size() != passes.size() + 1 || bounds_.back() > sweeps_.size())
    throw nb::value_error("one stretch of sweeps per pass");
  sweeps = std::move(sweeps_), bounds = std::move(bounds_), scratch = std::move(scratch_);
  for (Scratch& array : scratch) {
    int64_t& used = array.kept ? kept_bytes : passing_bytes;
    array.offset = used;
    used += padded(array.bytes);
  }
}

char* Arena::reserve(int64_t bytes) {
  memory_.reset(new char[bytes + 64]);
  return reinterpret_cast<char*>(padded(reinterpret_cast<intptr_t>(memory_.get())));
}

void Descent::add(size_t segment, int64_t* record, const Kernel& kernel, size_t first, size_t last, char* kept) {
  if (first == last) return;
  Job job{segment, record, &kernel, &kernel.sweeps[first], last - first, kept};
  int64_t spare = 0;
  for (size_t step = 0; step < job.steps; ++step) {
    const Sweep& sweep = job.sweeps[step];
    int64_t count = job.count(sweep), strands = sweep.strands(count), cost = sweep.code.cost;
    int64_t bytes = padded(strands * slots_ * sizeof(double));
    for (const Route& route : sweep.routes) {
      cost += route.axes.empty() ? 0 : kWorkPerRoute;
      bytes += route.shared ? (strands - 1) * padded(route.outputs * route.itemsize) : 0;
    }
    job.work += kWorkPerSweep + count * cost;
    job.largest = std::max(job.largest, strands > 1 ? count : 0);
    spare = std::max(spare, bytes);
    routes_ = std::max(routes_, sweep.routes.size());
  }
  job.spare = given_ ? 0 : kernel.passing_bytes;
  job.bytes = job.spare + spare;
  job.member = jobs_.size();
  jobs_.push_back(job);
}

char* Descent::array(const Job& job, const Route& route) const {
  char* base;
  if (route.operand >= 0) {
    base = reinterpret_cast<char*>(job.record[kFieldWords + route.operand]);
  } else if (given_) {
    auto [address, stride] = (*given_)[route.scratch];
    base = reinterpret_cast<char*>(address) + job.member * stride;
  } else {
    const Scratch& scratch = job.kernel->scratch[route.scratch];
    base = (scratch.kept ? job.kept : job.passing) + scratch.offset;
  }
  return base + route.offset * route.itemsize;
}

void Descent::run_strand(const Job& job, const Sweep& sweep, int64_t strand, char* own) const {
  int64_t count = job.count(sweep), strands = sweep.strands(count);
  int64_t begin = strand * sweep.strand, end = std::min(count, begin + sweep.strand);
  double* sums = reinterpret_cast<double*>(job.passing + job.spare) + strand * slots_;
  const double* reduced = reduced_ + job.segment * slots_;
  if (sweep.count < 0) return sweep.code.function(frame_, job.record, begin, end - begin, sums, reduced, totals_);

  size_t routes = sweep.routes.size();
  auto* record = reinterpret_cast<int64_t*>(own + routes_ * kTileBytes);
  auto** arrays = reinterpret_cast<char**>(record + kFieldWords + routes_);
  auto* partials = reinterpret_cast<double*>(arrays + routes_);
  std::copy_n(job.record, kFieldWords, record);
  record[kCount] = count;
  record[kOrigin] = sweep.origin;
  char* spare = job.passing + job.spare + padded(strands * slots_ * sizeof(double));
  int64_t tile = kBlock;
  for (size_t r = 0; r < routes; ++r) {
    const Route& route = sweep.routes[r];
    arrays[r] = array(job, route);
    record[kFieldWords + r] = reinterpret_cast<int64_t>(arrays[r]);
    if (!route.axes.empty()) tile = kTile;
    if (route.shared) {
      int64_t bytes = padded(route.outputs * route.itemsize);
      if (strand) arrays[r] = spare + (strand - 1) * bytes;
      spare += (strands - 1) * bytes;
    }
    if (route.shared || (route.reduces() && strands == 1)) {
      route.clear(arrays[r], route.outputs);
    } else if (route.reduces()) {
      const Route::Axis& lead = route.axes[0];
      route.clear(arrays[r] + begin / lead.inner * lead.stride * route.itemsize, (end - begin) / lead.inner * lead.stride);
    }
  }
  int64_t start = begin;
  do {
    int64_t length = std::min(tile, end - start);
    for (size_t r = 0; r < routes; ++r) {
      const Route& route = sweep.routes[r];
      if (route.axes.empty()) continue;
      record[kFieldWords + r] = reinterpret_cast<int64_t>(own + r * kTileBytes) - start * route.itemsize;
      if (route.move == kRead) route.carry(arrays[r], own + r * kTileBytes, start, length);
    }
    sweep.code.function(frame_, record, start, length, start == begin ? sums : partials, reduced, totals_);
    for (size_t r = 0; r < routes; ++r)
      if (const Route& route = sweep.routes[r]; !route.axes.empty() && route.move != kRead)
        route.carry(arrays[r], own + r * kTileBytes, start, length);
    if (start != begin)
      for (auto [slot, reduction] : sweep.code.reductions) accumulate(sums[slot], partials[slot], reduction);
  } while ((start += tile) < end);
}

void Descent::combine(const Job& job, const Sweep& sweep) const {
  int64_t strands = sweep.strands(job.count(sweep));
  char* spare = job.passing + job.spare;
  for (auto [slot, reduction] : sweep.code.reductions) {
    const double* parts = reinterpret_cast<double*>(spare) + slot;
    double& whole = reduced_[job.segment * slots_ + slot] = parts[0];
    for (int64_t strand = 1; strand < strands; ++strand) accumulate(whole, parts[strand * slots_], reduction);
  }
  spare += padded(strands * slots_ * sizeof(double));
  for (const Route& route : sweep.routes)
    for (int64_t strand = 1; route.shared && strand < strands; ++strand) {
      route.merge(array(job, route), spare);
      spare += padded(route.outputs * route.itemsize);
    }
}

// Every other sweep goes backwards, and so starts with what the last one left in cache.
void Descent::run_strands(const Job& job, size_t step, int64_t first, int64_t last, char* own) const {
  for (int64_t i = first; i < last; ++i) run_strand(job, job.sweeps[step], step % 2 ? last - 1 - (i - first) : i, own);
}

void Descent::run_alone(Job& job, char* own) const {
  job.passing = own + tiles_bytes_;
  for (size_t step = 0; step < job.steps; ++step) {
    const Sweep& sweep = job.sweeps[step];
    run_strands(job, step, 0, sweep.strands(job.count(sweep)), own);
    combine(job, sweep);
  }
}

// All the threads of the team call this. The first `threads` of them work.
void Descent::run_wave(const Job* const* begin, const Job* const* end, int64_t thread, int64_t threads,
                       char* own) const {
  size_t steps = 0;
  for (auto job = begin; job != end; ++job) steps = std::max(steps, (*job)->steps);
  for (size_t step = 0; step < steps; ++step) {
    auto each = [&](auto body) {
      for (auto job = begin; job != end; ++job)
        if (step < (*job)->steps) body(**job, (*job)->sweeps[step], job - begin);
    };
    int64_t total = 0, before = 0;
    bool combines = false;
    each([&](const Job& job, const Sweep& sweep, int64_t) {
      total += sweep.strands(job.count(sweep));
      combines |= !sweep.code.reductions.empty();
      for (const Route& route : sweep.routes) combines |= route.shared;
    });
    each([&](const Job& job, const Sweep& sweep, int64_t) {
      int64_t strands = sweep.strands(job.count(sweep));
      auto edge = [&](int64_t of) { return std::clamp<int64_t>(total * of / threads - before, 0, strands); };
      run_strands(job, step, edge(thread), edge(thread + 1), own);
      before += strands;
    });
    fence();
#pragma omp barrier
    if (!combines) continue;
    each([&](const Job& job, const Sweep& sweep, int64_t index) {
      if (index % threads == thread) combine(job, sweep);
    });
#pragma omp barrier
  }
}

void Descent::run(int totals) {
  int64_t work = 0;
  for (const Job& job : jobs_) work += job.work;
  [[maybe_unused]] int available = 1;
#ifdef _OPENMP
  if (work >= 2 * kWorkPerThread) available = host.threads();
#endif
  int64_t wanted = std::clamp<int64_t>(work / kWorkPerThread, 1, available);

  // Large segments go in waves that the threads share, each just long enough to keep all of them busy.
  std::vector<const Job*> together;
  std::vector<size_t> waves;
  int64_t alone_work = 0, alone_bytes = 0, wave_bytes = 0, elements = 0, used = 0;
  for (Job& job : jobs_) {
    job.alone = wanted == 1 || !job.largest || (job.largest <= kCached && job.work * kSegmentsPerShare * wanted <= work);
    if (job.alone) {
      alone_work += job.work;
      alone_bytes = std::max(alone_bytes, job.bytes);
      continue;
    }
    if (waves.empty() || elements + job.largest > kCached * wanted) {
      waves.push_back(together.size());
      elements = used = 0;
    }
    together.push_back(&job);
    job.offset = used;
    elements += job.largest;
    wave_bytes = std::max(wave_bytes, used += job.bytes);
  }
  tiles_bytes_ = routes_ * kTileBytes + padded((kFieldWords + 2 * routes_ + slots_) * sizeof(int64_t));
  int64_t own_bytes = tiles_bytes_ + alone_bytes;
  Arena arena;
  char* memory = arena.reserve(wave_bytes + wanted * own_bytes);
  for (Job& job : jobs_) job.passing = memory + job.offset;

  auto share = [&](int64_t thread, int64_t threads) {
    char* own = memory + wave_bytes + std::min(thread, threads - 1) * own_bytes;
    // Equal, contiguous shares keep each thread on the data that its cache held in the last call.
    int64_t before = 0;
    for (Job& job : jobs_) {
      if (!job.alone) continue;
      if ((before + job.work / 2) * threads / alone_work == thread) run_alone(job, own);
      before += job.work;
    }
    for (size_t wave = 0; wave < waves.size(); ++wave) {
      size_t last = wave + 1 < waves.size() ? waves[wave + 1] : together.size();
      run_wave(together.data() + waves[wave], together.data() + last, thread, threads, own);
    }
    fence();
  };
  if (work < 2 * kWorkPerThread) {
    share(0, 1);
  } else {
    nb::gil_scoped_release unlocked;
#ifdef _OPENMP
    // The team always has torch's size: OpenMP ends and restarts threads when that changes.
#pragma omp parallel num_threads(available) if (available > 1)
    share(omp_get_thread_num(), std::min<int64_t>(omp_get_num_threads(), wanted));
#else
    share(0, 1);
#endif
  }

  for (const Job& job : jobs_)
    for (size_t step = 0; step < job.steps; ++step)
      for (auto [slot, reduction] : job.sweeps[step].code.reductions)
        totals_[slot] = reduced_[job.segment * slots_ + slot] + (slot < totals ? totals_[slot] : -0.0);
}

}  // namespace flatparams
