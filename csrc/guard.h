// Notices when the dicts and lists that lead to an operand's tensors have changed.
#pragma once

#include "host.h"

namespace flatparams {

class Guard {
 public:
  // `whole`: dicts and lists that must keep all their items.
  // `entries`: (dict, keys) whose values under those keys must stay. An object stands for its `__dict__`.
  // `check`: None, or a callable for what neither can express.
  Guard(nb::list whole, nb::list entries, nb::object check);

  // Operands of one call may share a Guard; `call` lets it be checked once.
  bool holds(uint64_t call);

  // Whether no container in this one of `parts` shares has been written to. Any thread may ask.
  bool untouched(size_t part, size_t parts) const;

  uint64_t untouched_in = 0;  // the call that found all of them so
  nb::object kept;

 private:
  struct Watched {
    PyObject* container;  // null where any change of the tag is one too many
    uint32_t first, count;
    bool whole;
  };
  // A word that changes with every write to a container, and its value when the items were last compared.
  struct Tag {
    const uint64_t* word;
    uint64_t seen;
  };
  bool unchanged(const Watched& watched) const;

  std::vector<Watched> watched_;
  std::vector<Tag> tags_;
  std::vector<PyObject*> items_;  // keys and values in turn, or a list's items
  nb::handle check_;
  uint64_t checked_in_ = 0;
};

}  // namespace flatparams
