// The runtime as Python sees it; flatparams/_runtime.pyi has the signatures.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "call.h"
#include "keys.h"
#include "queue.h"
#include "selection.h"
#include "shortcut.h"

using namespace flatparams;
using namespace nb::literals;

namespace {

// The start of DLPack's DLPackExchangeAPI, major version 1.
struct ExchangeApi {
  uint32_t major, minor;
  void *previous, *allocate, *from_object, *to_object;
  int (*read_tensor)(void*, TensorView*);
};

PyTypeObject* type_forever(nb::object type) { return reinterpret_cast<PyTypeObject*>(type.release().ptr()); }

void trust(nb::type_object type) {
  for (PyTypeObject* known : host.subclasses)
    if (type.is(nb::handle(known))) return;
  host.subclasses.push_back(type_forever(type));
}

bool wants_shortcut() {
  const char* given = std::getenv("FLATPARAMS_SHORTCUT");
  std::string setting = given && *given ? given : "1";
  if (setting != "0" && setting != "1")
    throw nb::import_error(("FLATPARAMS_SHORTCUT is '" + setting + "'; it takes '0' or '1'.").c_str());
  return setting == "1";
}

void find_torch(nb::module_ module) {
  nb::module_ torch = nb::module_::import_("torch");
  nb::object capsule = torch.attr("Tensor").attr("__dlpack_c_exchange_api__");
  auto* api = static_cast<ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!api) throw nb::python_error();
  if (api->major != 1 || !api->read_tensor) throw nb::import_error("this torch lacks DLPack's exchange API 1.x");
  host.read_tensor = api->read_tensor;
  host.tensor_type = type_forever(torch.attr("Tensor"));
  host.parameter_type = type_forever(torch.attr("nn").attr("Parameter"));
  auto forever = [](nb::object object) { return object.release(); };
  host.increment_version = forever(nb::module_::import_("torch.autograd.graph").attr("increment_version"));
  host.clear_autocast_cache = forever(torch.attr("clear_autocast_cache"));
  host.get_num_threads = forever(torch.attr("get_num_threads"));
  host.grad = PyUnicode_InternFromString("grad");
  host.table = PyUnicode_InternFromString("table");
  host.local_tensor = PyUnicode_InternFromString("_local_tensor");
  host.to_local = PyUnicode_InternFromString("to_local");
  host.data_ptr = PyUnicode_InternFromString("data_ptr");
  module.attr("Stale") = host.stale = PyErr_NewException("flatparams._runtime.Stale", nullptr, nullptr);
  module.attr("Missing") = host.missing = PyErr_NewException("flatparams._runtime.Missing", nullptr, nullptr);
  module.attr("Overlap") = host.overlap = PyErr_NewException("flatparams._runtime.Overlap", nullptr, nullptr);
  if (wants_shortcut()) shortcut.calibrate(torch);
  module.attr("HAS_SHORTCUT") = shortcut.usable();
  pthread_atfork(nullptr, nullptr, [] { host.forked = true; });
}

// Gives the system advice on the huge pages that lie wholly within some memory.
[[maybe_unused]] void advise(uintptr_t begin, size_t bytes, int advice) {
  constexpr uintptr_t kHuge = 2 << 20;
  uintptr_t first = (begin + kHuge - 1) & ~(kHuge - 1), last = (begin + bytes) & ~(kHuge - 1);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, advice);
}

// This makes the first touch of a large buffer several times cheaper.
void use_huge_pages([[maybe_unused]] uintptr_t begin, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  advise(begin, bytes, MADV_HUGEPAGE);
#endif
}

// The contents no longer matter: until a page is written again, the system may take it.
void offer_pages([[maybe_unused]] uintptr_t begin, [[maybe_unused]] size_t bytes) {
#ifdef MADV_FREE
  advise(begin, bytes, MADV_FREE);
#endif
}

// "kRow, kSkipRow" becomes ("row", "skip_row").
nb::tuple python_names(Names names) {
  std::vector<std::string> result(1);
  for (char letter : names.text) {
    if (letter == ',') result.emplace_back();
    else if (letter >= 'A' && letter <= 'Z') result.back() += {'_', char(letter - 'A' + 'a')};
    else if (letter != ' ') result.back() += letter;
  }
  for (std::string& name : result) name.erase(0, std::strlen("k_"));
  return nb::tuple(nb::cast(result));
}

void export_constants(nb::module_ module) {
  module.attr("HEADER") = python_names(kHeaderNames);
  module.attr("FIELDS") = python_names(kFieldNames);
  module.attr("REDUCTIONS") = python_names(kReductionNames);
  module.attr("MOVES") = python_names(kMoveNames);
  module.attr("FLOATS") = python_names(kKindNames);
  module.attr("DIRECT") = int(kDirect);
  module.attr("SHARD") = int(kShard);
  module.attr("OPAQUE") = int(kOpaque);
  module.attr("WRITTEN") = int(kWritten);
  module.attr("OPTIONAL") = int(kOptional);
  module.attr("INTERPRETER") = kInterpreter;
  module.attr("MAX_NARROW_COUNT") = kMaxNarrowCount;
  module.attr("MAX_OPERANDS") = kMaxOperands;
}

using PassRow = std::tuple<uintptr_t, int64_t, std::vector<std::pair<int, int>>>;

Pass pass_from(const PassRow& row) {
  return {reinterpret_cast<PassFunction>(std::get<0>(row)), std::get<1>(row), std::get<2>(row)};
}

using SweepRow = std::tuple<PassRow, int64_t, int64_t, int64_t, size_t, bool, std::vector<Route>>;

void follow(Kernel& kernel, const std::vector<SweepRow>& rows, std::vector<size_t> bounds,
            const std::vector<std::pair<int64_t, bool>>& arrays) {
  std::vector<Sweep> sweeps;
  std::vector<Scratch> scratch;
  for (auto& [code, count, origin, strand, chain, by_rows, routes] : rows)
    sweeps.push_back({pass_from(code), count, origin, strand, chain, by_rows, routes});
  for (auto [bytes, kept] : arrays) scratch.push_back({bytes, kept});
  kernel.follow(std::move(sweeps), std::move(bounds), std::move(scratch));
}

nb::object reduced_of(const Call& call) {
  return nb::bytearray(call.reduced.data(), call.reduced.size() * sizeof(double));
}

}  // namespace

NB_MODULE(_runtime, m) {
  nb::set_leak_warnings(false);
  find_torch(m);
  export_constants(m);
  m.def("trust", trust);
  m.def("ties", ties);
  m.def("writes", [](nb::tuple tensors) {
    int64_t sum = 0;
    for (nb::handle tensor : tensors) {
      const uint32_t* version = shortcut.version(tensor.ptr());
      sum += version ? *version : nb::cast<int64_t>(tensor.attr("_version"));
    }
    return sum;
  });
  m.def("trained", [](nb::tuple leaves) {
    std::string flags = shortcut.trained(PySequence_Fast_ITEMS(leaves.ptr()), leaves.size());
    return nb::bytes(flags.data(), flags.size());
  });
  m.def("use_huge_pages", use_huge_pages);
  m.def("offer_pages", offer_pages);
  m.def("select_ranks", select_ranks, "parts"_a, "ranks"_a, "magnitude"_a, "wide"_a, "load"_a = nb::none());
  m.def("dtype_code", [](nb::handle tensor) {
    TensorView view;
    return host.read(tensor.ptr(), view) ? view.dtype : 0;
  });

  nb::class_<Guard>(m, "Guard", nb::type_slots(Collectable<Guard>::slots))
      .def(nb::init<nb::list, nb::list, nb::object>(), "whole"_a, "entries"_a, "check"_a.none())
      .def("holds", [](Guard& guard) { return guard.holds(next_stamp()); });
  nb::class_<Forms>(m, "Forms").def(nb::init<nb::list>());
  nb::class_<Offsets>(m, "Offsets").def(nb::init<std::vector<int64_t>, std::vector<int64_t>>());
  nb::class_<Table>(m, "Table", nb::type_slots(Collectable<Table>::slots))
      .def(nb::init<nb::object, const Offsets&, const std::vector<uintptr_t>&, nb::list>())
      .def(nb::init<nb::object, nb::tuple, bool, nb::object, nb::object, nb::list, bool>(), "forms"_a, "tensors"_a,
           "gradients"_a, "guard"_a.none(), "matches"_a, "watchers"_a, "versioned"_a)
      .def("refresh",
           [](Table& table) {
             std::vector<nb::object> held;
             uint64_t call = next_stamp();
             Table* tables[] = {&table};
             Table::skim(tables, 1, call);
             return table.refresh(call, held);
           })
      .def("touch", &Table::touch)
      .def_ro("stamp", &Table::stamp)
      .def_ro("pointers", &Table::pointers);

  using Sizes = const std::vector<int64_t>&;
  nb::class_<Route>(m, "Route").def(nb::init<int, int, int, int, int64_t, Sizes, Sizes, int64_t, int64_t>());
  nb::class_<Kernel>(m, "Kernel")
      .def("__init__", [](Kernel* self, int64_t id, const std::vector<PassRow>& passes, uint64_t uses,
                          uint64_t writes, int slots, bool returns) {
        new (self) Kernel{id, {}, uses, writes, slots, returns};
        for (const PassRow& row : passes) self->passes.push_back(pass_from(row));
        self->sweep_plainly();
      })
      .def("follow", follow);
  nb::class_<Call>(m, "Call")
      .def("redirect", &Call::redirect)
      .def("launch", &Call::launch)
      .def("sweep", &Call::sweep)
      .def("count_only", &Call::count_only)
      .def("finish", &Call::finish)
      .def_prop_ro("words", [](Call& call) { return call.frame().size(); })
      .def_rw("queues", &Call::queues)
      .def("rows", &Call::rows)
      .def("row_of", &Call::row_of)
      .def("kernels", &Call::kernels)
      .def("reduced_address", [](Call& call) { return reinterpret_cast<uintptr_t>(call.reduced.data()); })
      .def_ro("passes", &Call::passes)
      .def_ro("slots", &Call::slots);
  m.def("load_function", load_function);
  m.def("capturing", capturing);
  nb::class_<Queue>(m, "Queue")
      .def(nb::init<int, uintptr_t, uintptr_t, size_t, uintptr_t, const std::vector<Queue::LaunchRow>&>())
      .def("submit", &Queue::submit)
      .def("launch", &Queue::launch);
  nb::class_<Binding>(m, "Binding")
      .def(nb::init<const std::vector<Binding::SegmentRow>&, nb::list, std::vector<std::vector<int32_t>>,
                    std::vector<int>, const std::vector<std::pair<int, int>>&, int64_t, int, std::vector<int>,
                    bool, bool>())
      .def("prepare", &Binding::prepare, "classes"_a, "resolve"_a, "operands"_a, "numbers"_a, "steps"_a.none(),
           "context"_a)
      .def("recycle", &Binding::recycle)
      .def(
          "execute",
          [](Binding& binding, nb::tuple classes, nb::handle resolve, nb::tuple operands, nb::list numbers,
             nb::handle steps, nb::handle context) {
            nb::object object = binding.prepare(classes, resolve, operands, numbers, steps, context);
            Call& call = *nb::inst_ptr<Call>(object);
            call.launch_all();
            call.finish();
            nb::object result = call.returns ? reduced_of(call) : nb::none();
            binding.recycle(std::move(object));
            return result;
          },
          "classes"_a, "resolve"_a, "operands"_a, "numbers"_a, "steps"_a.none(), "context"_a);
}
