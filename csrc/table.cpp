#include "table.h"

#include "shortcut.h"

namespace flatparams {
namespace {

// Stands for a tensor that exists and has no memory to point at.
constexpr uintptr_t kNoMemory = 16;
// Freed storage reads as a null pointer plus the tensor's offset.
constexpr uintptr_t kLowestAddress = 1 << 16;

// A kernel or a forward pass has pushed the tensors' objects out of the cache, and waiting for them is most of a check.
template <class At>
void prefetch(At at, size_t i, size_t count, bool autograd) {
  constexpr size_t kAhead = 6;
  if (i + 3 * kAhead < count) __builtin_prefetch(at(i + 3 * kAhead));
  if (i + 2 * kAhead < count) shortcut.prefetch_body(at(i + 2 * kAhead));
  if (i + kAhead < count) shortcut.prefetch_parts(at(i + kAhead), autograd);
}

}  // namespace

Forms::Forms(nb::list rows) {
  for (nb::handle row : rows) {
    nb::tuple shape = nb::cast<nb::tuple>(row[5]), strides = nb::cast<nb::tuple>(row[6]);
    if (shape.size() != strides.size()) throw nb::value_error("one stride per dimension");
    Form form{nb::cast<uint32_t>(row[1]), nb::cast<int32_t>(row[3]), nb::cast<int32_t>(row[4]),
              int32_t(shape.size()), uint32_t(dims.size()), Access(nb::cast<int>(row[0])),
              nb::cast<uint8_t>(row[2]), 0, 1, 0, 0};
    for (nb::handle size : shape) form.numel *= dims.emplace_back(nb::cast<int64_t>(size));
    for (nb::handle stride : strides) dims.push_back(nb::cast<int64_t>(stride));
    form.bytes = form.numel * form.itemsize;
    form.reach = form.itemsize;
    for (int d = 0; d < form.ndim; ++d)
      form.reach += (dims[form.dims + d] - 1) * dims[form.dims + form.ndim + d] * form.itemsize;
    forms.push_back(form);
  }
}

Table::Table(nb::object forms_, const Offsets& offsets, const std::vector<uintptr_t>& buffers, nb::list watchers_)
    : kept(nb::make_tuple(forms_, watchers_)), forms(nb::cast<Forms*>(forms_)), watchers(watchers_) {
  if (offsets.offset.size() != forms->forms.size()) throw nb::value_error("one offset per segment");
  pointers.reserve(offsets.offset.size());
  for (size_t i = 0; i < offsets.offset.size(); ++i)
    pointers.push_back(forms->forms[i].numel ? buffers.at(offsets.buffer.at(i)) + offsets.offset[i] : kNoMemory);
}

Table::Table(nb::object forms_, nb::tuple tensors_, bool gradients_, nb::object guard, nb::object matches,
             nb::list watchers_, bool versioned_)
    : kept(nb::make_tuple(forms_, tensors_, guard, matches, watchers_)),
      forms(nb::cast<Forms*>(forms_)),
      pointers(forms->forms.size()),
      tensors(tensors_),
      watchers(watchers_),
      gradients(gradients_),
      versioned(versioned_),
      guard_(guard.is_none() ? nullptr : nb::cast<Guard*>(guard)),
      matches_(matches) {
  if (tensors_.size() != pointers.size()) throw nb::value_error("one tensor per segment");
}

std::optional<uintptr_t> Table::locate(size_t index, PyObject* tensor) const {
  if (tensor == Py_None) return 0;
  const Form& form = forms->forms[index];
  nb::object local;
  if (form.access == kOpaque) {
    if (!nb::cast<bool>(matches_(index, nb::handle(tensor)))) return {};
    return kNoMemory;
  }
  if (form.access == kShard) {
    local = host.local(tensor);
    tensor = local.ptr();
  }
  if (!host.trusts(tensor)) return {};
  uintptr_t address = form.numel ? shortcut.locate(tensor, form, forms->dims.data() + form.dims) : 0;
  return address ? address : examine(form, tensor);
}

std::optional<uintptr_t> Table::examine(const Form& form, PyObject* tensor) const {
  TensorView view;
  if (!host.read(tensor, view) || view.dtype != form.dtype || view.ndim != form.ndim ||
      view.device_type != form.device_type || view.device_index != form.device_index)
    return {};
  const int64_t *shape = forms->dims.data() + form.dims, *strides = shape + form.ndim;
  for (int d = 0; d < form.ndim; ++d)
    if (view.shape[d] != shape[d] || (view.strides[d] != strides[d] && shape[d] > 1 && form.numel)) return {};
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

bool Table::refresh(uint64_t call, std::vector<nb::object>& held) {
  if (!tensors) return true;
  if (guard_ && !guard_->holds(call)) return false;
  size_t count = pointers.size(), first = held.size();
  auto own = [&](size_t i) { return PyTuple_GET_ITEM(tensors.ptr(), i); };
  auto located = [&](size_t i) { return gradients ? held[first + i].ptr() : own(i); };
  for (size_t i = 0; gradients && i < count; ++i) {
    prefetch(own, i, count, true);
    held.emplace_back(checked(PyObject_GetAttr(own(i), host.grad.ptr())));
  }
  for (size_t i = 0; i < count; ++i) {
    prefetch(located, i, count, false);
    std::optional<uintptr_t> pointer = locate(i, located(i));
    if (!pointer) return false;
    if (*pointer == pointers[i]) continue;
    // Gradients move at every step. Anything else that moved may now share memory, which Python works out.
    if (located_ && !gradients) return false;
    pointers[i] = *pointer;
    stamp = next_stamp();
  }
  located_ = true;
  return true;
}

void Table::touch() {
  Versions versions;
  if (tensors)
    for (nb::handle tensor : tensors) {
      nb::object target = gradients ? nb::getattr(tensor, host.grad) : nb::borrow(tensor);
      if (!target.is_none()) versions.bump(target.ptr());
    }
  for (nb::handle watcher : watchers) versions.bump(watcher.ptr());
  versions.finish();
}

}  // namespace flatparams
