// Runs sweeps depth first: a segment goes through all of them while it is in cache.
#include "descent.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace flatparams {
namespace {

// In elements. A few tiles of this size stay in the first-level cache, beside what streams through it.
constexpr int64_t kTile = 2048;
constexpr int64_t kTileBytes = kTile * sizeof(double) + 64;
// In elements: what a few operands may have for one core's share of the caches to hold them.
constexpr int64_t kCached = 256 << 10;
// A thread takes a segment alone only if it has this many times as much to do, so that shares come out even.
constexpr int64_t kSegmentsPerShare = 8;
constexpr int64_t kWaveScratch = 4 << 20;  // in bytes
constexpr int64_t kWorkPerRoute = 4, kWorkPerSweep = 1 << 10;

int64_t padded(int64_t bytes) { return (bytes + 63) & ~int64_t(63); }

void alternate(std::vector<Sweep>& sweeps) {
  bool backwards = true;
  for (Sweep& sweep : sweeps) sweep.backwards = backwards ^= sweep.chain && sweep.code.cost;
}

int64_t work_of(const Sweep& sweep, int64_t count) {
  int64_t cost = sweep.code.cost;
  for (const Route& route : sweep.routes) cost += route.axes.empty() || sweep.by_rows ? 0 : kWorkPerRoute;
  return kWorkPerSweep + count * cost;
}

// If it can, a tile holds whole shuffles. It always holds whole blocks of 8-bit state.
int64_t tile_of(const Route& route) {
  int64_t unit = route.shuffle.lanes ? std::lcm<int64_t>(16 * route.axes[0].inner, 128) : kTile;
  return unit < kTile ? kTile / unit * unit : kTile;
}

// Points the code's record at the rows that start at `start`, and returns how many elements of each it is to take.
int64_t aim_at_rows(const Sweep& sweep, char* const* arrays, int64_t start, int64_t end, int64_t* pointers) {
  size_t routes = sweep.routes.size();
  auto mapped = [](const Route& route) { return !route.axes.empty(); };
  const std::vector<Route::Axis>& axes = std::find_if(sweep.routes.begin(), sweep.routes.end(), mapped)->axes;
  int64_t length = axes.back().size, *strides = pointers + routes + 2, rest = start, rows = 1;
  for (size_t r = 0; r < routes; ++r) pointers[r] = reinterpret_cast<int64_t>(arrays[r]);
  for (size_t at = 0; at < axes.size(); ++at) {
    int64_t index = rest < axes[at].inner ? 0 : rest / axes[at].inner;
    rest -= index * axes[at].inner;
    if (at + 2 == axes.size() && !rest) rows = std::clamp<int64_t>((end - start) / length, 1, axes[at].size - index);
    if (at + 1 == axes.size()) length = std::min(length - index, end - start);
    for (size_t r = 0; r < routes; ++r) {
      const Route& route = sweep.routes[r];
      int64_t stride = route.axes.empty() ? 0 : route.axes[at].stride * route.itemsize;
      pointers[r] += index * stride;
      if (at + 2 == axes.size()) strides[r] = stride;
    }
  }
  // A sum in float32 is kept short.
  pointers[routes] = std::clamp<int64_t>(kBlock / length, 1, rows);
  pointers[routes + 1] = axes.back().size;
  return std::min(length, kBlock);
}

}  // namespace

void Kernel::sweep_plainly() {
  bounds = {0};
  for (const Pass& pass : passes) {
    if (pass.function) sweeps.push_back({pass});
    bounds.push_back(sweeps.size());
  }
  alternate(sweeps);
}

void Kernel::follow(std::vector<Sweep> sweeps_, std::vector<size_t> bounds_, std::vector<Scratch> scratch_) {
  if (bounds_.size() != passes.size() + 1 || bounds_.back() > sweeps_.size())
    throw nb::value_error("one stretch of sweeps per pass");
  sweeps = std::move(sweeps_), bounds = std::move(bounds_), scratch = std::move(scratch_);
  alternate(sweeps);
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

// Each strand's slots, and a copy of each shared reduction's outputs for every strand but the first.
int64_t Descent::spare_bytes(const Job& job, const Sweep& sweep) const {
  int64_t strands = sweep.strands(job.count(sweep)), bytes = padded(strands * slots_ * sizeof(double));
  for (const Route& route : sweep.routes)
    if (route.shared()) bytes += (strands - 1) * padded(route.outputs * route.itemsize);
  return bytes;
}

void Descent::add(size_t segment, int64_t* record, const Kernel& kernel, size_t first, size_t last, char* kept) {
  if (first == last) return;
  Job& job = jobs_.emplace_back(Job{segment, record, &kernel, &kernel.sweeps[first], last - first, kept});
  int64_t most = 0, spare = 0;
  for (size_t step = 0; step < job.steps; ++step) {
    const Sweep& sweep = job.sweeps[step];
    int64_t count = job.count(sweep);
    job.work += work_of(sweep, count);
    job.revisits |= step && sweep.chain && sweep.code.cost;
    if (sweep.code.cost && count > sweep.strand) job.largest = std::max(job.largest, count);
    most = std::max(most, spare = (sweep.chain ? 0 : spare) + spare_bytes(job, sweep));
    routes_ = std::max(routes_, sweep.routes.size());
  }
  job.spare = given_ ? 0 : kernel.passing_bytes;
  job.bytes = job.spare + most;
  job.member = jobs_.size() - 1;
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

void Descent::run_strand(const Job& job, const Sweep& sweep, int64_t strand, char* spare, char* own) const {
  int64_t count = job.count(sweep), begin = strand * sweep.strand, end = std::min(count, begin + sweep.strand);
  double* sums = reinterpret_cast<double*>(spare) + strand * slots_;
  const double* reduced = reduced_ + job.segment * slots_;
  if (sweep.count < 0) return sweep.code.function(frame_, job.record, begin, end - begin, sums, reduced, totals_);

  size_t routes = sweep.routes.size();
  auto** arrays = reinterpret_cast<char**>(own + routes_ * kTileBytes);
  auto* partials = reinterpret_cast<double*>(arrays + routes_);
  auto *record = reinterpret_cast<int64_t*>(partials + slots_), *pointers = record + kFieldWords;
  std::copy_n(job.record, kFieldWords, record);
  record[kCount] = count;
  record[kOrigin] = sweep.origin;
  int64_t strands = sweep.strands(count), tile = kBlock;
  spare += padded(strands * slots_ * sizeof(double));
  for (size_t r = 0; r < routes; ++r) {
    const Route& route = sweep.routes[r];
    pointers[r] = reinterpret_cast<int64_t>(arrays[r] = array(job, route));
    if (!route.axes.empty()) tile = std::min(tile, tile_of(route));
    if (route.shared()) {
      int64_t bytes = padded(route.outputs * route.itemsize);
      if (strand) arrays[r] = spare + (strand - 1) * bytes;
      spare += (strands - 1) * bytes;
    }
    if (route.shared() || (route.reduces() && strands == 1)) {
      route.clear(arrays[r], route.outputs);
    } else if (route.reduces()) {
      int64_t share = route.outputs / (count / route.slab);
      route.clear(arrays[r] + begin / route.slab * share * route.itemsize, (end - begin) / route.slab * share);
    }
  }
  int64_t start = begin;
  do {
    double* results = start == begin ? sums : partials;
    if (sweep.by_rows) {
      int64_t length = aim_at_rows(sweep, arrays, start, end, pointers);
      record[kOrigin] = sweep.origin + start;
      sweep.code.function(frame_, record, 0, length, results, reduced, totals_);
      start += length * pointers[routes];
    } else {
      int64_t length = std::min(tile, end - start);
      for (size_t r = 0; r < routes; ++r) {
        const Route& route = sweep.routes[r];
        if (route.axes.empty()) continue;
        pointers[r] = reinterpret_cast<int64_t>(own + r * kTileBytes) - start * route.itemsize;
        if (route.move == kRead) route.carry(arrays[r], own + r * kTileBytes, start, length);
      }
      sweep.code.function(frame_, record, start, length, results, reduced, totals_);
      for (size_t r = 0; r < routes; ++r)
        if (const Route& route = sweep.routes[r]; !route.axes.empty() && route.move != kRead)
          route.carry(arrays[r], own + r * kTileBytes, start, length);
      start += length;
    }
    if (results != sums)
      for (auto [slot, reduction] : sweep.code.reductions) accumulate(sums[slot], partials[slot], reduction);
  } while (start < end);
}

void Descent::combine(const Job& job, size_t step) const {
  char* spare = job.passing + job.spare;
  for (size_t link = 0; link < job.sweeps[step].chain; ++link) {
    const Sweep& sweep = job.sweeps[step + link];
    int64_t strands = sweep.strands(job.count(sweep));
    for (auto [slot, reduction] : sweep.code.reductions) {
      const double* parts = reinterpret_cast<double*>(spare) + slot;
      double& whole = reduced_[job.segment * slots_ + slot] = parts[0];
      for (int64_t strand = 1; strand < strands; ++strand) accumulate(whole, parts[strand * slots_], reduction);
    }
    spare += padded(strands * slots_ * sizeof(double));
    for (const Route& route : sweep.routes)
      for (int64_t strand = 1; strand < strands && route.shared(); ++strand) {
        route.merge(array(job, route), spare);
        spare += padded(route.outputs * route.itemsize);
      }
  }
}

void Descent::run_strands(const Job& job, size_t step, int64_t first, int64_t last, char* own) const {
  const Sweep* chain = job.sweeps + step;
  for (int64_t i = first; i < last; ++i) {
    char* spare = job.passing + job.spare;
    for (size_t link = 0; link < chain->chain; ++link) {
      if (link) spare += spare_bytes(job, chain[link - 1]);
      run_strand(job, chain[link], chain->backwards ? last - 1 - (i - first) : i, spare, own);
    }
  }
}

void Descent::run_alone(Job job, char* own) const {
  job.passing = own + tiles_bytes_;
  for (size_t step = 0; step < job.steps; step += job.sweeps[step].chain) {
    const Sweep& sweep = job.sweeps[step];
    run_strands(job, step, 0, sweep.strands(job.count(sweep)), own);
    combine(job, step);
  }
}

// All the threads of the team call this. The first `threads` of them work.
void Descent::run_wave(const Job* const* begin, const Job* const* end, int64_t thread, int64_t threads,
                       char* own) const {
  size_t steps = 0;
  for (auto job = begin; job != end; ++job) steps = std::max(steps, (*job)->steps);
  for (size_t step = 0; step < steps; ++step) {
    // Calls `body` with each job that starts a chain here, its index, and the chain's work.
    auto each = [&](auto body) {
      for (auto job = begin; job != end; ++job) {
        int64_t work = 0;
        for (size_t link = 0; step < (*job)->steps && link < (*job)->sweeps[step].chain; ++link)
          work += work_of((*job)->sweeps[step + link], (*job)->count((*job)->sweeps[step + link]));
        if (work) body(**job, job - begin, work);
      }
    };
    int64_t total = 0, before = 0;
    bool combines = false;
    each([&](const Job& job, int64_t, int64_t work) {
      total += work;
      for (size_t link = 0; link < job.sweeps[step].chain; ++link) {
        combines |= !job.sweeps[step + link].code.reductions.empty();
        for (const Route& route : job.sweeps[step + link].routes) combines |= route.shared();
      }
    });
    if (!total) continue;
    each([&](const Job& job, int64_t, int64_t work) {
      int64_t strands = job.sweeps[step].strands(job.count(job.sweeps[step]));
      auto edge = [&](int64_t of) {
        double part = double(std::clamp<int64_t>(total * of / threads - before, 0, work)) / work;
        return std::llround(part * strands);
      };
      run_strands(job, step, edge(thread), edge(thread + 1), own);
      before += work;
    });
    fence();
#pragma omp barrier
    if (!combines) continue;
    each([&](const Job& job, int64_t index, int64_t) {
      if (index % threads == thread) combine(job, step);
    });
#pragma omp barrier
  }
}

void Descent::run(int totals) {
  int64_t work = 0;
  for (const Job& job : jobs_) work += job.work;
  int available = work < 2 * kWorkPerThread ? 1 : host.threads();
  int64_t wanted = std::clamp<int64_t>(work / kWorkPerThread, 1, available);

  // Large segments go in waves that the threads share, each just long enough to keep all of them busy.
  std::vector<const Job*> together;
  std::vector<size_t> waves;
  int64_t alone_work = 0, alone_bytes = 0, wave_bytes = 0, elements = 0, used = 0;
  for (Job& job : jobs_) {
    bool small = job.revisits && job.largest <= kCached && job.work * kSegmentsPerShare * wanted <= work;
    job.alone = wanted == 1 || !job.largest || small;
    if (job.alone) {
      alone_work += job.work;
      alone_bytes = std::max(alone_bytes, job.bytes);
      continue;
    }
    int64_t cached = job.revisits ? job.largest : 0;
    if (waves.empty() || (cached && elements + cached > kCached * wanted) || used > kWaveScratch) {
      waves.push_back(together.size());
      elements = used = 0;
    }
    together.push_back(&job);
    job.offset = used;
    elements += cached;
    wave_bytes = std::max(wave_bytes, used += job.bytes);
  }
  tiles_bytes_ = routes_ * kTileBytes + padded((kFieldWords + 3 * routes_ + 2 + slots_) * sizeof(int64_t));
  int64_t own_bytes = tiles_bytes_ + alone_bytes;
  Arena arena;
  char* memory = arena.reserve(wave_bytes + wanted * own_bytes);
  for (Job& job : jobs_) job.passing = memory + job.offset;

  auto share = [&](int64_t thread, int64_t threads) {
    char* own = memory + wave_bytes + std::min(thread, threads - 1) * own_bytes;
    // Equal, contiguous shares keep each thread on the data that its cache held in the last call.
    int64_t before = 0, first = alone_work * thread / threads, last = alone_work * (thread + 1) / threads;
    for (const Job& job : jobs_) {
      if (!job.alone) continue;
      if (int64_t middle = before + job.work / 2; middle >= first && middle < last) run_alone(job, own);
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
    in_team(available, wanted, share);
  }

  for (const Job& job : jobs_)
    for (size_t step = 0; step < job.steps; ++step)
      for (auto [slot, reduction] : job.sweeps[step].code.reductions)
        totals_[slot] = reduced_[job.segment * slots_ + slot] + (slot < totals ? totals_[slot] : -0.0);
}

}  // namespace flatparams
