#include "table.h"

#include <utility>

#include "processor.h"
#include "shortcut.h"

namespace flatparams {
namespace {

// Stands for a tensor that exists and has no memory to point at.
constexpr uintptr_t kNoMemory = 16;
// Freed storage reads as a null pointer plus the tensor's offset.
constexpr uintptr_t kLowestAddress = 1 << 16;

// In tensors: the fewest that repay waking the threads, or sharing among threads that will wake anyway; and one share.
constexpr size_t kWorthWaking = 8192, kWorthSharing = 1024, kPart = 512;

Form form_of(nb::handle row) {
  Form form{};
  form.access = Access(nb::cast<int>(row[0]));
  form.type = type_of(nb::cast<uint32_t>(row[1]), nb::cast<int32_t>(row[3]), nb::cast<int32_t>(row[4]));
  form.reach = form.itemsize = nb::cast<int64_t>(row[2]);
  form.numel = 1;
  for (nb::handle size : row[5]) form.numel *= form.shape.emplace_back(nb::cast<int64_t>(size));
  for (nb::handle stride : row[6]) form.strides.push_back(nb::cast<int64_t>(stride));
  size_t ndim = form.shape.size();
  if (ndim != form.strides.size()) throw nb::value_error("one stride per dimension");
  form.bytes = form.numel * form.itemsize;
  for (size_t d = 0; d < ndim; ++d) form.reach += (form.shape[d] - 1) * form.strides[d] * form.itemsize;
  auto expect = [&](size_t word, int64_t value) { form.words[word] = value, form.cared[word] = -1; };
  bool plain = form.access != kOpaque && form.numel && ndim <= kInlineDimensions;
  expect(kDimensions, plain ? int64_t(ndim) : -1);
  for (size_t d = 0; plain && d < ndim; ++d) {
    expect(kSizes + d, form.shape[d]);
    if (form.shape[d] > 1) expect(kStrides + d, form.strides[d]);
  }
  return form;
}

}  // namespace

Forms::Forms(nb::list rows) {
  nb::dict known;
  for (nb::handle row : rows) {
    nb::handle index = PyDict_SetDefault(known.ptr(), row.ptr(), nb::int_(distinct_.size()).ptr());
    if (!index) throw nb::python_error();
    if (index_.emplace_back(nb::cast<uint32_t>(index)) == distinct_.size()) distinct_.push_back(form_of(row));
  }
}

Table::Table(nb::object forms_, const Offsets& offsets, const std::vector<uintptr_t>& buffers, nb::list watchers_)
    : kept(nb::make_tuple(forms_, watchers_)), forms(nb::cast<Forms*>(forms_)), watchers(watchers_) {
  if (offsets.offset.size() != forms->size()) throw nb::value_error("one offset per segment");
  pointers.reserve(offsets.offset.size());
  for (size_t i = 0; i < offsets.offset.size(); ++i)
    pointers.push_back((*forms)[i].numel ? buffers.at(offsets.buffer.at(i)) + offsets.offset[i] : kNoMemory);
}

Table::Table(nb::object forms_, nb::tuple tensors_, bool gradients_, nb::object guard, nb::object matches,
             nb::list watchers_, bool versioned_)
    : kept(nb::make_tuple(forms_, tensors_, guard, matches, watchers_)),
      forms(nb::cast<Forms*>(forms_)),
      pointers(forms->size()),
      tensors(tensors_),
      watchers(watchers_),
      gradients(gradients_),
      versioned(versioned_),
      guard_(guard.is_none() ? nullptr : nb::cast<Guard*>(guard)),
      matches_(matches),
      kinds_(forms->size()) {
  if (tensors_.size() != pointers.size()) throw nb::value_error("one tensor per segment");
}

// For a tensor that the shortcut could not place as it is.
std::optional<uintptr_t> Table::locate(size_t index, PyObject* tensor) {
  if (tensor == Py_None) return 0;
  const Form& form = (*forms)[index];
  if (form.access == kDirect) return examine(form, tensor);
  if (form.access == kOpaque) {
    if (!nb::cast<bool>(matches_(index, nb::handle(tensor)))) return {};
    return kNoMemory;
  }
  nb::object local = host.local(tensor);
  uintptr_t address;
  shortcut.locate(&(tensor = local.ptr()), 1, *forms, index, &kinds_[index], &address);
  return address ? address : examine(form, tensor);
}

std::optional<uintptr_t> Table::examine(const Form& form, PyObject* tensor) const {
  TensorView view;
  if (!host.read(tensor, view) || size_t(view.ndim) != form.shape.size() ||
      type_of(view.dtype, view.device_type, view.device_index) != form.type)
    return {};
  for (int d = 0; d < view.ndim; ++d)
    if (view.shape[d] != form.shape[d] || (view.strides[d] != form.strides[d] && form.shape[d] > 1 && form.numel))
      return {};
  if (form.numel == 0) return kNoMemory;
  uintptr_t address = reinterpret_cast<uintptr_t>(view.data);
  if (address < kLowestAddress) return {};
  address += view.byte_offset;
  // DLPack ignores the negative and conjugate bits, and how much memory the storage has.
  nb::handle object(tensor);
  if (nb::cast<bool>(object.attr("is_neg")()) || nb::cast<bool>(object.attr("is_conj")())) return {};
  int64_t offset = nb::cast<int64_t>(object.attr("storage_offset")()) * form.itemsize;
  if (offset + form.reach > nb::cast<int64_t>(object.attr("untyped_storage")().attr("nbytes")())) return {};
  shortcut.vouch(tensor, form, address);
  return address;
}

bool Table::refresh_run(PyObject* const* run, size_t first, size_t count) {
  uintptr_t addresses[Shortcut::kRun];
  shortcut.locate(run, count, *forms, first, &kinds_[first], addresses);
  for (size_t i = 0; i < count; ++i) {
    uintptr_t address = addresses[i];
    if (!address || (*forms)[first + i].access != kDirect) {
      std::optional<uintptr_t> found = locate(first + i, run[i]);
      if (!found) return false;
      address = *found;
    }
    if (address == pointers[first + i]) continue;
    // Gradients move at every step. Anything else that moved may now share memory, which Python works out.
    if (located_ && !gradients) return false;
    pointers[first + i] = address;
    stamp = next_stamp();
  }
  return true;
}

bool Table::unmoved(size_t part, size_t parts) {
  size_t end = pointers.size() * (part + 1) / parts;
  for (size_t first = pointers.size() * part / parts; first < end; first += Shortcut::kRun) {
    size_t count = std::min(Shortcut::kRun, end - first);
    PyObject* const* run = &PyTuple_GET_ITEM(tensors.ptr(), first);
    uintptr_t addresses[Shortcut::kRun];
    shortcut.locate(run, count, *forms, first, &kinds_[first], addresses);
    for (size_t i = 0; i < count; ++i) {
      bool placed = addresses[i] ? (*forms)[first + i].access == kDirect : run[i] == Py_None;
      if (!placed || addresses[i] != pointers[first + i]) return false;
    }
  }
  return true;
}

// The caller keeps the GIL, so no Python runs while the other threads read its objects.
void Table::skim(Table* const* tables, size_t count, uint64_t call, bool threaded) {
  auto size = [](const Table* table) {
    return table && table->located_ && !table->gradients ? table->pointers.size() : 0;
  };
  size_t total = 0;
  for (size_t i = 0; i < count; ++i) total += size(tables[i]);
  int available = total < (threaded ? kWorthSharing : kWorthWaking) || !shortcut.usable() ? 1 : host.threads();
  if (available == 1) return;
  struct Part {
    Table* table;
    size_t index, parts;
    bool unmoved, untouched;
  };
  std::vector<Part> all;
  for (size_t i = 0; i < count; ++i) {
    Table* table = tables[i];
    if (!size(table) || std::exchange(table->unmoved_in_, call) == call) continue;
    if (table->guard_) table->guard_->untouched_in = call;
    for (size_t index = 0, parts = (size(table) - 1) / kPart + 1; index < parts; ++index)
      all.push_back({table, index, parts, false, false});
  }
  in_team(available, all.size(), [&](size_t thread, size_t threads) {
    for (size_t i = all.size() * thread / threads; thread < threads && i < all.size() * (thread + 1) / threads; ++i) {
      auto& [table, index, parts, unmoved, untouched] = all[i];
      unmoved = table->unmoved(index, parts);
      untouched = !table->guard_ || table->guard_->untouched(index, parts);
    }
  });
  for (const Part& part : all) {
    if (!part.unmoved) part.table->unmoved_in_ = 0;
    if (!part.untouched) part.table->guard_->untouched_in = 0;
  }
}

bool Table::refresh(uint64_t call, std::vector<nb::object>& held) {
  if (!tensors) return true;
  if (guard_ && !guard_->holds(call)) return false;
  if (unmoved_in_ == call) return true;
  for (size_t first = 0; first < pointers.size(); first += Shortcut::kRun) {
    size_t count = std::min(Shortcut::kRun, pointers.size() - first);
    PyObject *const *run = &PyTuple_GET_ITEM(tensors.ptr(), first), *found[Shortcut::kRun];
    if (gradients) {
      size_t at = held.size();
      held.resize(at + count);
      shortcut.gradients(run, count, found);
      for (size_t i = 0; i < count; ++i) held[at + i] = nb::steal(found[i]);
      for (size_t i = 0; i < count; ++i)
        if (!found[i]) found[i] = (held[at + i] = checked(PyObject_GetAttr(run[i], host.grad.ptr()))).ptr();
    }
    if (!refresh_run(gradients ? found : run, first, count)) return false;
  }
  located_ = true;
  return true;
}

void Table::touch() {
  Versions versions;
  std::vector<nb::object> held;
  if (tensors)
    for (nb::handle tensor : tensors) {
      nb::handle target = gradients ? held.emplace_back(nb::getattr(tensor, host.grad)) : tensor;
      if (!target.is_none()) versions.bump(target.ptr());
    }
  for (nb::handle watcher : watchers) versions.bump(watcher.ptr());
  versions.finish();
}

nb::tuple ties(nb::handle named) {
  auto key = nb::steal<nb::list>(checked(PyMapping_Keys(named.ptr())).release());
  auto values = nb::steal<nb::list>(checked(PyMapping_Values(named.ptr())).release());
  // Open addressing. A slot holds a number from 1 into `distinct`.
  std::vector<uint32_t> slots(4 * values.size() + 1), numbers;
  numbers.reserve(values.size());
  nb::list distinct;
  bool tensors = true;
  for (nb::handle value : values) {
    size_t at = (reinterpret_cast<uint64_t>(value.ptr()) * 0x9E3779B97F4A7C15 >> 32) * slots.size() >> 32;
    while (slots[at] && PyList_GET_ITEM(distinct.ptr(), slots[at] - 1) != value.ptr()) at = (at + 1) % slots.size();
    if (!slots[at]) distinct.append(value), slots[at] = uint32_t(distinct.size());
    numbers.push_back(slots[at]);
    tensors &= host.is_torchs(value.ptr()) || PyObject_TypeCheck(value.ptr(), host.tensor_type);
  }
  for (size_t i = 0; distinct.size() < numbers.size() && i < numbers.size(); ++i) key.append(numbers[i]);
  return nb::make_tuple(nb::tuple(key), nb::tuple(distinct), tensors);
}

}  // namespace flatparams
