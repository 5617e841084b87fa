// One pointer per segment of an operand, checked against the operand's layout on every call.
#pragma once

#include <optional>

#include "forms.h"
#include "guard.h"

namespace flatparams {

// For each segment, which buffer it lies in and at what byte offset.
struct Offsets {
  std::vector<int64_t> buffer, offset;
};

inline uint64_t next_stamp() {
  static uint64_t stamp = 0;
  return ++stamp;
}

class Table {
 public:
  // Segments of private buffers, which nobody can move.
  Table(nb::object forms, const Offsets& offsets, const std::vector<uintptr_t>& buffers, nb::list watchers);
  // Tensors (or None) that others own, or their gradients. `matches(index, tensor)` checks opaque ones.
  Table(nb::object forms, nb::tuple tensors, bool gradients, nb::object guard, nb::object matches,
        nb::list watchers, bool versioned);

  // Whether the tensors still fit the layout. Gradients are appended to `held`, one per segment.
  bool refresh(uint64_t call, std::vector<nb::object>& held);
  // If the tables have very many tensors, all threads look for those that `refresh` can leave out in this call.
  // `threaded`: the call is about to use those threads.
  static void skim(Table* const* tables, size_t count, uint64_t call, bool threaded = false);
  // Tells autograd that every segment was written.
  void touch();

  nb::object kept;
  const Forms* forms;
  std::vector<uintptr_t> pointers;  // zero for None
  uint64_t stamp = next_stamp();    // changes with the pointers
  nb::handle tensors;               // null for private buffers
  nb::handle watchers;              // more tensors over the same memory, with version counters of their own
  bool gradients = false, versioned = false;

 private:
  std::optional<uintptr_t> locate(size_t index, PyObject* tensor);
  std::optional<uintptr_t> examine(const Form& form, PyObject* tensor) const;
  bool unmoved(size_t part, size_t parts);
  bool refresh_run(PyObject* const* run, size_t first, size_t count);

  Guard* guard_ = nullptr;
  nb::handle matches_;
  std::vector<uint8_t> kinds_;  // for the shortcut
  bool located_ = false;
  uint64_t unmoved_in_ = 0;  // the call that found every tensor where it was
};

// A mapping's (key, each value once, whether all are tensors). The key is its names and, if some of those are one
// object, then the number of each one's value.
nb::tuple ties(nb::handle named);

}  // namespace flatparams
