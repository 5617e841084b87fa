// A Binding pairs the segments of several layouts. A Call fills a frame from it and runs kernels on that.
#pragma once

#include <map>
#include <memory>
#include <tuple>

#include "kernel.h"
#include "processor.h"
#include "table.h"

namespace flatparams {

// A frame is an array of 64-bit words: a header, a record for each segment, then rows.
// A row is a kernel's id and its scalars; segments that have the same scalars share one.
NAMED_ENUM(Header, int, kMembers, kStream, kRecordWords, kSkipRow);
// The operands' pointers follow these fields of a record.
NAMED_ENUM(Field, int, kRow, kCount, kNumel, kOrigin, kKey, kSegment, kAligned);
constexpr int kHeaderWords = kHeaderNames.size(), kFieldWords = kFieldNames.size();

// A float32 counts no further.
constexpr int64_t kMaxNarrowCount = 1 << 24;

// Besides the members of a stack. A set of operands is one word, with a bit for each.
constexpr size_t kMaxOperands = 8 * sizeof(uint64_t);

enum Role { kWritten = 1, kOptional = 2 };

// For each array of scratch: where the first segment's lies, and the bytes from one segment's to the next.
using Addresses = std::vector<std::pair<uintptr_t, int64_t>>;

// Memory that starts on a cache line.
class Arena {
 public:
  char* reserve(int64_t bytes);

 private:
  std::shared_ptr<char[]> memory_;
};

class Call;

class Binding {
 public:
  // `segments`: (count, numel, origin, key, class, runs on this runtime) for each.
  // `entries[operand][segment]`: its index in that operand's table, or -1.
  // `staged`: the (operand, segment) pairs that Python redirects to a copy.
  // `ready[t]`: the first pass that may read total t.
  using SegmentRow = std::tuple<int64_t, int64_t, int64_t, int64_t, int, bool>;
  Binding(const std::vector<SegmentRow>& segments, nb::list forms, std::vector<std::vector<int32_t>> entries,
          std::vector<int> roles, const std::vector<std::pair<int, int>>& staged, int64_t members, int stacked,
          std::vector<int> ready, bool stream, bool may_alias);

  // `steps` is None or an operand of counts, which are advanced if its table is versioned.
  // `classes[i]` is (evaluate, index into `numbers`, site), and `resolve(i, variant)` gives a Kernel.
  nb::object prepare(nb::tuple classes, nb::handle resolve, nb::tuple operands, nb::list numbers,
                     nb::handle steps, nb::handle context);
  void recycle(nb::object call);

 private:
  friend class Call;
  struct Task {
    int64_t segment, start, count;
  };
  const Form& form(size_t operand, size_t segment) const {
    return (*forms_[operand])[entries_[operand][segment]];
  }

  size_t size_, operands_, words_, fixed_;
  nb::list forms_objects_;
  std::vector<const Forms*> forms_;
  std::vector<std::vector<int32_t>> entries_;
  std::vector<int> roles_, written_, classes_, ready_;
  std::vector<bool> staged_;
  std::vector<int64_t> frame_;
  std::vector<Task> tasks_;
  std::map<std::pair<int, int64_t>, nb::object> kernels_;
  int totals_;
  int64_t elements_ = 0;
  bool may_alias_, all_native_ = true;
  // Calls that are not in use, the oldest first. Threads may share a Binding, and so may models that take turns.
  std::vector<nb::object> spares_;
};

class Call {
 public:
  explicit Call(Binding& binding);

  void prepare(nb::tuple classes, nb::handle resolve, nb::tuple operands, nb::list numbers, nb::handle steps,
               nb::handle context);
  void redirect(size_t operand, size_t segment, uintptr_t pointer);
  void launch(size_t pass) { run(pass, pass + 1); }
  void launch_all();
  // Some of a kernel's sweeps that belong to no pass, on segments that take that kernel.
  void sweep(const std::vector<size_t>& segments, size_t first, size_t last, const Addresses& scratch);
  // After a failure: only these segments count the step.
  void count_only(const std::vector<size_t>& segments);
  // Counts the step and tells autograd what was written.
  void finish();
  void release();

  const std::vector<int64_t>& frame() const { return frame_; }
  nb::list rows() const;
  nb::tuple kernels() const;  // the ids of those that run, in order
  const std::vector<int32_t>& row_of() const { return row_of_; }

  // Whether its frame still holds the pointers of this table, as the first operand's.
  bool led_by(const Table& table) const { return stamps_[0] == table.stamp; }

  size_t passes = 0, slots = 0;
  bool returns = false;
  std::vector<double> reduced;  // [segment][slot], then a row of totals
  nb::object queues = nb::none();  // for Python, since they too must not serve two threads at once

 private:
  struct Row {
    int cls;
    uint64_t absent;
    int64_t step, offset;
    const Kernel* kernel;
    nb::object values;
  };
  // A float32, as torch keeps it, or a float64 once it has outgrown that.
  struct Count {
    uintptr_t address;
    bool wide;
    int64_t get() const { return int64_t(wide ? *reinterpret_cast<double*>(address) : *reinterpret_cast<float*>(address)); }
    void set(int64_t value) const {
      if (wide) *reinterpret_cast<double*>(address) = double(value);
      else *reinterpret_cast<float*>(address) = float(value);
    }
  };
  struct Span {
    uintptr_t begin, end;
    bool operator<(const Span& other) const { return begin < other.begin; }
  };
  int64_t* record(size_t segment) { return frame_.data() + kHeaderWords + segment * binding_.words_; }
  uintptr_t pointer(size_t operand, size_t segment) { return uintptr_t(record(segment)[kFieldWords + operand]); }
  void gather();
  void check_overlap(size_t operand);
  Row evaluate(int cls, uint64_t absent, int64_t step, nb::tuple classes, nb::handle resolve, nb::list numbers,
               nb::handle context);
  const Pass* pass_of(size_t segment, size_t pass) const;
  void run(size_t first, size_t last);
  void run_across(size_t pass);
  void run_tasks(size_t pass, size_t begin, size_t end);
  void combine(size_t pass);

  Binding& binding_;
  std::vector<int64_t> frame_;
  std::vector<Table*> tables_;  // the operands', then the counts' or null
  std::vector<size_t> gradients_at_;
  std::vector<uint64_t> stamps_, nulls_;
  std::vector<Span> spans_;
  std::vector<nb::object> held_;
  std::vector<Row> rows_;
  std::vector<int32_t> row_of_, last_row_;
  std::vector<std::tuple<Count, int64_t, size_t>> counts_;  // each with its next value and its segment
  Arena kept_;
  char* kept_scratch_ = nullptr;
  std::vector<double> partials_;
  std::vector<int64_t> work_;
  uint64_t optional_ = 0;
  bool threaded_ = false;  // whether its last pass across the segments was shared among threads
};

}  // namespace flatparams
