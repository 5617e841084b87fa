// Notices when the dicts and lists that lead to an operand's tensors have changed.
#pragma once

#include "host.h"

namespace flatparams {

class Guard {
 public:
  // `whole`: dicts and lists that must keep all their items.
  // `entries`: (dict, keys) whose values under those keys must stay.
  // `check`: None, or a callable for what neither can express.
  Guard(nb::list whole, nb::list entries, nb::object check);

  // Operands of one call may share a Guard; `call` lets it be checked once.
  bool holds(uint64_t call);

  nb::object kept;

 private:
  struct Watched {
    PyObject* container;
    uint64_t version;
    uint32_t first, count;
    bool whole;
  };
  bool unchanged(const Watched& watched) const;

  std::vector<Watched> watched_;
  std::vector<PyObject*> items_;  // keys and values in turn, or a list's items
  nb::handle check_;
  uint64_t checked_in_ = 0;
};

}  // namespace flatparams
