// Floyd and Rivest's selection: a random sample gives two keys that all but surely enclose the answer. One pass counts
// what lies outside them and keeps the few keys between. The sample changes only the time taken, never the result.
#include "selection.h"

#include <cmath>
#include <exception>

#include "keys.h"

namespace flatparams {
namespace {

constexpr int kBlock = 512;           // keys made at a time; all of a block's buffers stay in L1
constexpr int64_t kTask = 32768;      // elements that are counted together
constexpr int64_t kSampled = 4096;    // with fewer elements, every key is kept
constexpr int64_t kThreaded = 32768;  // with fewer, waking a thread costs more than it saves
constexpr double kDeviations = 3.5;   // one sample in 2,000 then misses, and is drawn again

template <class Body>
void for_each(int64_t count, int threads, Body body) {
  if (threads == 1) {
    for (int64_t i = 0; i < count; ++i) body(i);
    return;
  }
  std::exception_ptr failure;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (int64_t i = 0; i < count; ++i) {
    try {
      body(i);
    } catch (...) {
#pragma omp critical(flatparams_selection)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

template <class Key>
struct Task {
  Part* part;
  int64_t start, count, position;
  int64_t below = 0, at_low = 0, at_high = 0;
  std::vector<Key> between = {};
};

template <class Key>
VECTORIZED void tally(Task<Key>& task, bool magnitude, Key low, Key high) {
  alignas(64) Key keys[kBlock], kept[kBlock];
  alignas(64) uint8_t inside[kBlock];
  Key below = 0, at_low = 0, at_high = 0;
  task.between.clear();
  for (int64_t done = 0; done < task.count; done += kBlock) {
    int count = int(std::min<int64_t>(kBlock, task.count - done)), found = 0;
    keys_of<kBlock>(*task.part, task.start + done, count, magnitude, keys);
    for (int i = 0; i < count; ++i) {
      below += keys[i] < low;
      at_low += keys[i] == low;
      at_high += keys[i] == high;
      inside[i] = (keys[i] > low) & (keys[i] < high);
    }
    std::fill(inside + count, inside + (count + 63) / 64 * 64, 0);
    for (int i = 0; i < count; i += 64) {
      uint64_t mask = 0;
      // The product gathers eight flags, one from each byte, into its top byte.
      for (int j = 0; j < 64; j += 8) mask |= element<uint64_t>(int64_t(inside + i + j), 0) * 0x0102040810204080 >> 56 << j;
      for (; mask; mask &= mask - 1) kept[found++] = keys[i + __builtin_ctzll(mask)];
    }
    task.between.insert(task.between.end(), kept, kept + found);
  }
  task.below = below, task.at_low = at_low, task.at_high = at_high;
}

// Where in a task the `nth` copy of a key lies.
template <class Key>
VECTORIZED int64_t locate(const Task<Key>& task, bool magnitude, Key key, int64_t nth) {
  alignas(64) Key keys[kBlock];
  for (int64_t done = 0; done < task.count; done += kBlock) {
    int count = int(std::min<int64_t>(kBlock, task.count - done));
    keys_of<kBlock>(*task.part, task.start + done, count, magnitude, keys);
    Key copies = 0;
    for (int i = 0; i < count; ++i) copies += keys[i] == key;
    if (copies < nth) {
      nth -= copies;
      continue;
    }
    for (int i = 0;; ++i)
      if (keys[i] == key && --nth == 0) return done + i;
  }
  return task.count - 1;  // another thread or process has written to the tensor
}

template <class Key>
VECTORIZED void all_keys(const Part& part, bool magnitude, Key* keys) {
  for (int64_t done = 0; done < part.count; done += kBlock)
    keys_of<kBlock>(part, done, int(std::min<int64_t>(kBlock, part.count - done)), magnitude, keys + done);
}

template <class Key>
VECTORIZED std::pair<int64_t, int64_t> below_and_at(const Key* keys, int64_t count, Key key) {
  int64_t below = 0, at = 0;
  for (int64_t i = 0; i < count; ++i) below += keys[i] < key, at += keys[i] == key;
  return {below, at};
}

// One rank among the elements of some parts.
template <class Key>
class Problem {
 public:
  Problem(Part* begin, Part* end, int64_t rank, bool magnitude, nb::handle load)
      : begin_(begin), end_(end), rank_(rank), magnitude_(magnitude), load_(load) {
    for (const Part* part = begin; part != end; ++part) size += part->count;
    if (rank < 0 || rank > size) throw nb::value_error("a rank is out of range");
  }

  void solve(int threads) {
    if (rank_ == 0) return;
    if (size < kSampled) return solve_directly();
    std::vector<Task<Key>> tasks;
    int64_t passed = 0;
    for (Part* part = begin_; part != end_; passed += part++->count)
      for (int64_t start = 0; start < part->count; start += kTask)
        tasks.push_back({part, start, std::min(kTask, part->count - start), passed + start});
    for (double deviations = kDeviations;; deviations *= 2) {
      draw_bounds(deviations);
      for (size_t first = 0, last; first < tasks.size(); first = last) {
        last = load_.is_none() ? tasks.size() : first + (loaded(tasks[first].part).count + kTask - 1) / kTask;
        for_each(last - first, threads, [&](int64_t t) { tally(tasks[first + t], magnitude_, low_, high_); });
      }
      if (conclude(tasks)) return;
    }
  }

  int64_t size = 0;
  double value = -INFINITY, position = -1;

 private:
  const Part& loaded(Part* part) {
    if (!load_.is_none() && part != current_) {
      nb::gil_scoped_acquire locked;
      nb::object addresses = load_(part - begin_);
      part->address = nb::cast<int64_t>(addresses[0]), part->base = nb::cast<int64_t>(addresses[1]);
      current_ = part;
    }
    return *part;
  }

  void found(Key key, int64_t at) { value = bits<Real<Key>>(flipped(key)), position = double(at); }

  void solve_directly() {
    Key keys[kSampled], *next = keys;
    for (Part* part = begin_; part != end_; next += part++->count) all_keys(loaded(part), magnitude_, next);
    Key key = bisect(keys, size, rank_, low_, high_);
    auto [below, copies] = below_and_at(keys, size, key);
    int64_t nth = rank_ - below, at = nth == copies ? size - 1 : 0;
    while (nth < copies && !(keys[at] == key && --nth == 0)) ++at;
    found(key, at);
  }

  // One element from each of equal stretches. With size^(2/3) of them, the sample and the kept keys cost about the same.
  void draw_bounds(double deviations) {
    int64_t stretch = int64_t(2 * std::cbrt(double(size))), count = size / stretch, passed = 0;
    std::vector<Key> sample(count);
    Part* part = begin_;
    for (int64_t i = 0; i < count; ++i) {
      random_ = random_ * 6364136223846793005 + 1442695040888963407;
      int64_t at = i * stretch + int64_t((random_ >> 32) * uint64_t(stretch) >> 32);
      while (at >= passed + part->count) passed += part++->count;
      keys_of<1>(loaded(part), at - passed, 1, magnitude_, &sample[i]);
    }
    double share = double(rank_) / double(size), margin = deviations * (std::sqrt(count * share * (1 - share)) + 1);
    int64_t first = int64_t(share * count - margin), last = int64_t(share * count + margin) + 1;
    constexpr Key kLeast = std::numeric_limits<Key>::min();
    low_ = first < 1 ? kLeast : bisect(sample.data(), count, first, kLeast, kLargest<Key>);
    high_ = last > count ? kLargest<Key> : bisect(sample.data(), count, last, kLeast, kLargest<Key>);
  }

  // False if the bounds missed the answer.
  bool conclude(const std::vector<Task<Key>>& tasks) {
    int64_t nth = rank_, at_low = 0, inside = 0, at_high = 0;
    for (const Task<Key>& task : tasks)
      nth -= task.below, at_low += task.at_low, inside += task.between.size(), at_high += task.at_high;
    if (nth < 1 || nth > at_low + inside + (low_ == high_ ? 0 : at_high)) return false;
    Key key = low_;
    int64_t copies = at_low;
    if (nth > at_low + inside) {
      key = high_, copies = at_high, nth -= at_low + inside;
    } else if (nth > at_low) {
      std::vector<Key> between;
      between.reserve(inside);
      for (const Task<Key>& task : tasks) between.insert(between.end(), task.between.begin(), task.between.end());
      key = bisect(between.data(), inside, nth - at_low, low_, high_);
      auto [below, at] = below_and_at(between.data(), inside, key);
      copies = at, nth -= at_low + below;
    }
    found(key, nth == copies ? size - 1 : position_of(tasks, key, nth));
    return true;
  }

  int64_t position_of(const std::vector<Task<Key>>& tasks, Key key, int64_t nth) {
    for (const Task<Key>& task : tasks) {
      int64_t copies = key == low_    ? task.at_low
                       : key == high_ ? task.at_high
                                      : below_and_at(task.between.data(), task.between.size(), key).second;
      if (nth <= copies) {
        loaded(task.part);
        return task.position + locate(task, magnitude_, key, nth);
      }
      nth -= copies;
    }
    return size - 1;
  }

  Part *begin_, *end_, *current_ = nullptr;
  int64_t rank_;
  bool magnitude_;
  nb::handle load_;
  Key low_ = std::numeric_limits<Key>::min(), high_ = kLargest<Key>;
  uint64_t random_ = 0;
};

template <class Key>
nb::bytearray solve_all(Part* parts, size_t each, Words ranks, bool magnitude, nb::handle load) {
  std::vector<Problem<Key>> problems;
  int64_t total = 0;
  for (size_t i = 0; i < ranks.size(); ++i)
    total += problems.emplace_back(parts + i * each, parts + (i + 1) * each, ranks(i), magnitude, load).size;
  int threads = total < kThreaded ? 1 : host.threads();
  {
    nb::gil_scoped_release unlocked;
    // A problem that would keep one thread busy after the others are done is shared among them all.
    int64_t large = std::max(2 * kTask, total / (4 * threads));
    for (Problem<Key>& problem : problems)
      if (problem.size > large) problem.solve(threads);
    for_each(problems.size(), problems.size() > 1 ? threads : 1, [&](int64_t i) {
      if (problems[i].size <= large) problems[i].solve(1);
    });
  }
  std::vector<double> results(2 * problems.size());
  for (size_t i = 0; i < problems.size(); ++i)
    results[i] = problems[i].value, results[problems.size() + i] = problems[i].position;
  return nb::bytearray(results.data(), results.size() * sizeof(double));
}

}  // namespace

nb::bytearray select_ranks(Words parts, Words ranks, bool magnitude, bool wide, nb::handle load) {
  constexpr size_t kWords = sizeof(Part) / sizeof(int64_t);
  if (!ranks.size() || parts.size() % (kWords * ranks.size())) throw nb::value_error("equally many parts for each rank");
  auto solve = wide ? solve_all<int64_t> : solve_all<int32_t>;
  return solve(reinterpret_cast<Part*>(parts.data()), parts.size() / kWords / ranks.size(), ranks, magnitude, load);
}

}  // namespace flatparams
