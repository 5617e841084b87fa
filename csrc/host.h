// What the runtime needs from torch. It is reached through Python and DLPack, never linked,
// so that one build serves every torch version.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstdint>
#include <vector>

namespace nb = nanobind;

namespace flatparams {

// DLPack's DLTensor.
struct TensorView {
  void* data;
  int32_t device_type, device_index;
  int32_t ndim;
  uint32_t dtype;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
};

struct Host {
  int (*read_tensor)(void*, TensorView*) = nullptr;
  // Types whose memory is what DLPack says it is. It also "succeeds" on wrappers such as DTensor.
  PyTypeObject *tensor_type = nullptr, *parameter_type = nullptr;
  std::vector<PyTypeObject*> subclasses;
  nb::handle increment_version, clear_autocast_cache, get_num_threads;
  nb::handle stale, missing, overlap;
  nb::handle grad, table, local_tensor, to_local, data_ptr;
  bool forked = false;

  bool is_torchs(PyObject* tensor) const {
    return (Py_TYPE(tensor) == tensor_type) | (Py_TYPE(tensor) == parameter_type);
  }
  bool trusts(PyObject* tensor) const {
    return is_torchs(tensor) || std::find(subclasses.begin(), subclasses.end(), Py_TYPE(tensor)) != subclasses.end();
  }

  bool read(PyObject* tensor, TensorView& view) const {
    if (trusts(tensor) && read_tensor(tensor, &view) == 0) return true;
    PyErr_Clear();
    return false;
  }

  // A DTensor's part on this rank, or None for any other tensor. The private attribute is there for speed:
  // the public method goes through autograd.
  nb::object local(nb::handle tensor) const {
    nb::object part = nb::getattr(tensor, local_tensor, nb::none());
    return part.is_none() && nb::hasattr(tensor, to_local) ? tensor.attr(to_local)() : part;
  }

  // OpenMP hangs in a forked child whose parent has used it.
  int threads() const {
#ifdef _OPENMP
    if (!forked) return nb::cast<int>(get_num_threads());
#endif
    return 1;
  }
};

inline Host host;

inline nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

[[noreturn]] inline void raise(nb::handle type, nb::handle argument = nb::none()) {
  PyErr_SetObject(type.ptr(), argument.ptr());
  throw nb::python_error();
}

// Type slots that let Python's collector see the one reference, `kept`, that a T holds.
template <class T>
struct Collectable {
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<T>(self)->kept.ptr());
    return 0;
  }
  static int clear(PyObject* self) {
    nb::inst_ptr<T>(self)->kept.reset();
    return 0;
  }
  static inline PyType_Slot slots[] = {
      {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
      {Py_tp_clear, reinterpret_cast<void*>(clear)},
      {0, nullptr}};
};

}  // namespace flatparams
