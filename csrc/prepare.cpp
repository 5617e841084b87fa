// Everything before a kernel runs, and the bookkeeping after it. Nothing is written until all checks pass.
#include <algorithm>
#include <cstring>

#include "call.h"
#include "shortcut.h"

namespace flatparams {
namespace {

constexpr size_t kSpareCalls = 4;

}  // namespace

Binding::Binding(const std::vector<SegmentRow>& segments, nb::list forms, std::vector<std::vector<int32_t>> entries,
                 std::vector<int> roles, const std::vector<std::pair<int, int>>& staged, int64_t members,
                 int stacked, std::vector<int> ready, bool stream, bool may_alias)
    : size_(segments.size()),
      operands_(entries.size()),
      words_(kFieldWords + operands_),
      fixed_(operands_ - stacked),
      forms_objects_(forms),
      entries_(std::move(entries)),
      roles_(std::move(roles)),
      ready_(std::move(ready)),
      staged_(size_ * operands_),
      frame_(kHeaderWords + size_ * words_),
      totals_(int(ready_.size())),
      may_alias_(may_alias) {
  if (fixed_ > kMaxOperands) throw nb::value_error("more than MAX_OPERANDS operands besides a stack");
  if (roles_.size() != operands_ || forms.size() != operands_)
    throw nb::value_error("a binding takes one role and one layout per operand");
  for (size_t op = 0; op < operands_; ++op) {
    forms_.push_back(nb::cast<Forms*>(forms[op]));
    if (entries_[op].size() != size_) throw nb::value_error("one entry per segment");
    for (int32_t entry : entries_[op])
      if (entry >= int64_t(forms_[op]->size())) throw nb::index_error("entry outside its layout");
    if (roles_[op] & kWritten) written_.push_back(int(op));
  }
  for (auto [op, segment] : staged) staged_.at(op * size_ + segment) = true;
  frame_[kMembers] = members;
  frame_[kStream] = stream;
  frame_[kRecordWords] = words_;
  frame_[kSkipRow] = -1;
  for (size_t s = 0; s < size_; ++s) {
    auto [count, numel, origin, key, cls, native] = segments[s];
    int64_t* record = frame_.data() + kHeaderWords + s * words_;
    record[kCount] = count;
    record[kNumel] = numel;
    record[kOrigin] = origin;
    record[kKey] = key;
    record[kSegment] = s;
    classes_.push_back(cls);
    all_native_ &= native;
    elements_ += count;
    // An empty segment gets a task too: it still has per-parameter values.
    for (int64_t start = 0; native && (start < count || start == 0); start += kBlock)
      tasks_.push_back({int64_t(s), start, std::min(kBlock, count - start)});
  }
}

nb::object Binding::prepare(nb::tuple classes, nb::handle resolve, nb::tuple operands, nb::list numbers,
                            nb::handle steps, nb::handle context) {
  if (operands.size() != operands_) throw nb::value_error("wrong number of operands");
  nb::object lead = nb::getattr(operands[0], host.table), call;
  auto fits = [&](nb::handle spare) { return nb::inst_ptr<Call>(spare)->led_by(nb::cast<Table&>(lead)); };
  auto spare = std::find_if(spares_.begin(), spares_.end(), fits);
  if (spare == spares_.end() && spares_.size() >= kSpareCalls) spare = spares_.begin();
  if (spare == spares_.end()) {
    call = nb::cast(Call(*this));
  } else {
    call = std::move(*spare);
    spares_.erase(spare);
  }
  nb::inst_ptr<Call>(call)->prepare(classes, resolve, operands, numbers, steps, context);
  return call;
}

void Binding::recycle(nb::object call) {
  nb::cast<Call&>(call).release();
  if (spares_.size() < kSpareCalls) spares_.push_back(std::move(call));
}

Call::Call(Binding& binding)
    : binding_(binding),
      frame_(binding.frame_),
      tables_(binding.operands_ + 1),
      gradients_at_(binding.operands_ + 1),
      stamps_(binding.operands_),
      nulls_(binding.size_),
      row_of_(binding.size_) {
  for (size_t op = 0; op < binding.fixed_; ++op)
    if (binding.roles_[op] & kOptional) optional_ |= uint64_t(1) << op;
}

// Copies the pointers of the tables that changed since the last call, and checks them for overlap.
void Call::gather() {
  const Binding& b = binding_;
  bool any = false, written = false;
  for (size_t op = 0; op < b.operands_; ++op) {
    if (tables_[op]->stamp == stamps_[op]) continue;
    // A state dict gets a new table at each call, most often with the pointers of the last.
    bool same = stamps_[op] != 0;
    uint64_t bit = op < b.fixed_ ? uint64_t(1) << op : 0;
    for (size_t s = 0; s < b.size_; ++s) {
      int32_t entry = b.entries_[op][s];
      uintptr_t found = entry < 0 ? 0 : tables_[op]->pointers[entry];
      if (!found && !bit) throw nb::value_error("a member of a stack has no tensor");
      same &= pointer(op, s) == found;
      record(s)[kFieldWords + op] = int64_t(found);
      nulls_[s] = found ? nulls_[s] & ~bit : nulls_[s] | bit;
    }
    if (same) stamps_[op] = tables_[op]->stamp;
    any |= !same;
    written |= !same && b.roles_[op] & kWritten;
  }
  if (!any) return;
  if (written) {
    spans_.clear();
    for (int op : b.written_) check_overlap(op);
    if (!std::is_sorted(spans_.begin(), spans_.end())) std::sort(spans_.begin(), spans_.end());
    for (size_t i = 1; i < spans_.size(); ++i)
      if (spans_[i].begin < spans_[i - 1].end) raise(host.overlap);
  }
  for (size_t op = 0; op < b.operands_; ++op) {
    bool changed = tables_[op]->stamp != stamps_[op];
    if (!(b.roles_[op] & kWritten) && (written || changed)) check_overlap(op);
    stamps_[op] = tables_[op]->stamp;
  }
  if (b.all_native_) return;
  for (size_t s = 0; s < b.size_; ++s) {
    uintptr_t bits = record(s)[kOrigin] & 3;
    for (size_t op = 0; op < b.operands_; ++op)
      if (pointer(op, s) && !b.staged_[op * b.size_ + s] && b.form(op, s).numel > 1)
        bits |= pointer(op, s) & 15;
    record(s)[kAligned] = bits == 0;
  }
}

// Collects the memory of a written operand, or checks a read one against what was collected.
// An operand may coincide with a written one element for element, if the program allows that.
void Call::check_overlap(size_t op) {
  const Binding& b = binding_;
  bool writes = b.roles_[op] & kWritten;
  for (size_t s = 0; s < b.size_; ++s) {
    uintptr_t begin = pointer(op, s);
    if (!begin) continue;
    const Form& form = b.form(op, s);
    if (!form.bytes || form.access == kOpaque) continue;
    bool staged = b.staged_[op * b.size_ + s], twin = false;
    for (int other : b.written_) {
      if (writes && size_t(other) >= op) break;
      if (pointer(other, s) != begin) continue;
      if (!b.may_alias_) raise(host.overlap);
      twin |= !b.staged_[other * b.size_ + s] && b.form(other, s).bytes == form.bytes;
    }
    if (twin || staged) continue;
    uintptr_t end = begin + form.bytes;
    if (!writes) {
      auto after = std::lower_bound(spans_.begin(), spans_.end(), Span{end, end});
      if (after != spans_.begin() && after[-1].end > begin) raise(host.overlap);
    } else if (!spans_.empty() && spans_.back().end == begin) {
      spans_.back().end = end;
    } else {
      spans_.push_back({begin, end});
    }
  }
}

Call::Row Call::evaluate(int cls, uint64_t absent, int64_t step, nb::tuple classes, nb::handle resolve,
                         nb::list numbers, nb::handle context) {
  nb::tuple spec = nb::cast<nb::tuple>(classes[cls]);
  nb::object given = checked(PySequence_GetItem(numbers.ptr(), nb::cast<Py_ssize_t>(spec[1])));
  nb::int_ step_object(step), absent_object(absent);
  PyObject* arguments[] = {given.ptr(), step_object.ptr(), absent_object.ptr(), spec[2].ptr(), context.ptr()};
  nb::tuple values = nb::cast<nb::tuple>(checked(PyObject_Vectorcall(spec[0].ptr(), arguments, 5, nullptr)));
  std::pair<int, int64_t> key{cls, nb::cast<int64_t>(values[0])};
  auto found = binding_.kernels_.find(key);
  if (found == binding_.kernels_.end()) {
    nb::object kernel = resolve(cls, key.second);
    nb::cast<const Kernel&>(kernel);
    found = binding_.kernels_.emplace(key, kernel).first;
  }
  Row row{cls, absent, step, kSkipRow, nb::inst_ptr<Kernel>(found->second), values};
  if (row.kernel->passes.empty()) return row;
  row.offset = frame_.size();
  frame_.push_back(row.kernel->id);
  for (size_t i = 1; i < values.size(); ++i) {
    PyObject* value = PyTuple_GET_ITEM(values.ptr(), i);
    double number;
    if (PyFloat_Check(value) || PyLong_Check(value)) {
      number = PyFloat_AsDouble(value);
      if (number == -1 && PyErr_Occurred()) throw nb::python_error();
    } else {
      // A tensor that the kernel reads for itself. Addresses are below 2^53, so a double holds them.
      number = nb::cast<double>(checked(PyObject_CallMethodNoArgs(value, host.data_ptr.ptr())));
    }
    std::memcpy(&frame_.emplace_back(), &number, sizeof number);
  }
  passes = std::max(passes, row.kernel->passes.size());
  slots = std::max(slots, size_t(row.kernel->slots));
  returns |= row.kernel->returns;
  return row;
}

void Call::prepare(nb::tuple classes, nb::handle resolve, nb::tuple operands, nb::list numbers, nb::handle steps,
                   nb::handle context) {
  const Binding& b = binding_;
  uint64_t call = next_stamp();
  for (size_t op = 0; op <= b.operands_; ++op) {
    nb::handle operand = op < b.operands_ ? PyTuple_GET_ITEM(operands.ptr(), op) : steps.ptr();
    tables_[op] = operand.is_none() ? nullptr : nb::cast<Table*>(held_.emplace_back(nb::getattr(operand, host.table)));
    if (op < b.operands_ && (!tables_[op] || tables_[op]->forms != b.forms_[op])) raise(host.stale);
  }
  Table::skim(tables_.data(), tables_.size(), call, threaded_);
  for (size_t op = 0; op <= b.operands_; ++op) {
    gradients_at_[op] = held_.size();
    if (tables_[op] && !tables_[op]->refresh(call, held_)) raise(host.stale);
  }
  Table* counts = tables_.back();
  if (counts && counts->pointers.size() != b.size_) raise(host.stale);
  gather();

  frame_.resize(b.frame_.size());
  passes = slots = 0;
  returns = false;
  last_row_.assign(classes.size(), -1);
  std::map<std::tuple<int, uint64_t, int64_t>, int32_t> others;
  nb::object missing;
  auto lacks = [&](size_t op, size_t segment) {
    if (!missing.is_valid()) missing = nb::list();
    missing.attr("append")(nb::make_tuple(op, segment));
  };
  for (size_t s = 0; s < b.size_; ++s) {
    int cls = b.classes_[s];
    uint64_t absent = nulls_[s] & optional_;
    int64_t step = 0;
    // The second operand of an optimizer is the gradient: without one, a step is not counted.
    if (counts && !(absent & 2)) {
      Count count{counts->pointers[s], (*counts->forms)[s].itemsize == sizeof(double)};
      step = count.address ? count.get() + 1 : 1;
      if (!count.address || (step > kMaxNarrowCount && !count.wide)) lacks(b.operands_, s);
      if (counts->versioned) counts_.emplace_back(count, step, s);
    }
    int32_t& index = last_row_.at(cls);
    if (index < 0 || rows_[index].absent != absent || rows_[index].step != step) {
      if (index >= 0) others[{cls, rows_[index].absent, rows_[index].step}] = index;
      auto known = others.find({cls, absent, step});
      if (known != others.end()) {
        index = known->second;
      } else {
        rows_.push_back(evaluate(cls, absent, step, classes, resolve, numbers, context));
        index = int32_t(rows_.size()) - 1;
      }
    }
    for (uint64_t bits = rows_[index].kernel->uses & nulls_[s]; bits; bits &= bits - 1) lacks(__builtin_ctzll(bits), s);
    // A needless write would take the line from the thread that runs this segment.
    if (row_of_[s] != index) row_of_[s] = index;
    if (record(s)[kRow] != rows_[index].offset) record(s)[kRow] = rows_[index].offset;
  }
  if (missing.is_valid()) raise(host.missing, missing);
  reduced.assign((b.size_ + 1) * slots, 0.0);
}

void Call::redirect(size_t operand, size_t segment, uintptr_t pointer) {
  if (!binding_.staged_.at(operand * binding_.size_ + segment)) throw nb::value_error("not a staged entry");
  record(segment)[kFieldWords + operand] = int64_t(pointer);
  stamps_[operand] = 0;
}

void Call::count_only(const std::vector<size_t>& segments) {
  std::vector<bool> chosen(binding_.size_);
  for (size_t segment : segments) chosen.at(segment) = true;
  auto left_out = [&](const auto& count) { return !chosen[std::get<2>(count)]; };
  counts_.erase(std::remove_if(counts_.begin(), counts_.end(), left_out), counts_.end());
}

void Call::finish() {
  const Binding& b = binding_;
  for (auto [count, step, segment] : counts_) count.set(step);
  Versions versions;
  for (int op : b.written_) {
    const Table& table = *tables_[op];
    for (nb::handle watcher : nb::borrow<nb::list>(table.watchers)) versions.bump(watcher.ptr());
    if (!table.versioned) continue;
    const int32_t* entries = b.entries_[op].data();
    auto writes = [&](const Row& row) { return row.kernel->writes >> op & 1; };
    bool all = std::all_of(rows_.begin(), rows_.end(), writes);
    for (size_t s = 0; s < b.size_; ++s)
      if (all || writes(rows_[row_of_[s]]))
        versions.bump(table.gradients ? held_[gradients_at_[op] + entries[s]].ptr()
                                      : PyTuple_GET_ITEM(table.tensors.ptr(), entries[s]));
  }
  versions.finish();
}

void Call::release() {
  held_.clear();
  rows_.clear();
  counts_.clear();
  kept_ = {};
  kept_scratch_ = nullptr;
}

nb::list Call::rows() const {
  nb::list result;
  for (const Row& row : rows_) result.append(nb::make_tuple(row.kernel->id, row.values));
  return result;
}

nb::tuple Call::kernels() const {
  std::vector<int64_t> used;
  for (const Row& row : rows_)
    if (!row.kernel->passes.empty()) used.push_back(row.kernel->id);
  std::sort(used.begin(), used.end());
  used.erase(std::unique(used.begin(), used.end()), used.end());
  nb::list result;
  for (int64_t id : used) result.append(id);
  return nb::tuple(result);
}

}  // namespace flatparams
