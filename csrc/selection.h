// The k-th smallest of many values, in about one pass over them. execution/ranks.py describes the result.
#pragma once

#include <nanobind/ndarray.h>

#include "host.h"

namespace flatparams {

using Words = nb::ndarray<int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// `parts` holds five words for each tensor: its address, its base's, their two dtypes, and its count. A null address
// reads as zeros. The parts are divided equally among the `ranks`, which count from 1. Values are compared as
// doubles if `wide` is set, else as floats. Returns doubles: the value for each rank, then the position for each.
// For one rank among more than fits in memory, `load(part)` gives two addresses that hold until its next call.
nb::bytearray select_ranks(Words parts, Words ranks, bool magnitude, bool wide, nb::handle load);

}  // namespace flatparams
