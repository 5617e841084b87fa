// Puts a prepared call on a GPU stream. CUDA's driver is loaded on first use, so nothing links against it.
#pragma once

#include <string>

#include "call.h"

namespace flatparams {

// Stands for the GPU in Triton's interpreter, whose memory is the host's.
constexpr int kInterpreter = -1;

// Loads machine code on a device for good, and returns the function `name` in it.
uintptr_t load_function(int device, nb::bytes code, const std::string& name, int shared_bytes);
// Whether work put on this stream is recorded into a CUDA graph.
bool capturing(uintptr_t stream);

// The launches of one set of kernels on one stream, and the device's copy of the frame that they read.
class Queue {
 public:
  // (pass, function, programs, threads, bytes of shared memory, arguments).
  // A function is what load_function returns, or in the interpreter a callable of the programs and the arguments.
  using LaunchRow = std::tuple<size_t, nb::object, unsigned, unsigned, unsigned, std::vector<int64_t>>;
  Queue(int device, uintptr_t stream, uintptr_t frame, size_t capacity, uintptr_t reduced,
        const std::vector<LaunchRow>& launches);

  // Enqueues the passes from `first` up to `last`. If it `begins` the call, it first brings the frame up to date and
  // clears the slots.
  void submit(const Call& call, size_t first, size_t last, bool begins);
  // Enqueues one more kernel.
  void launch(const LaunchRow& row);

 private:
  struct Launch {
    size_t pass;
    uintptr_t function;
    nb::object interpret;
    unsigned programs, threads, shared_bytes;
    // Triton appends pointers to scratch memory, which these kernels do not use. The spare words are those, as nulls.
    std::vector<int64_t> arguments;
    size_t given;
  };
  Launch prepared(const LaunchRow& row) const;
  void enqueue(Launch& launch);
  void upload(const std::vector<int64_t>& frame);

  int device_;
  uintptr_t stream_, frame_, reduced_;
  std::vector<int64_t> uploaded_;  // never reallocated: a captured graph copies from it at every replay
  size_t known_ = 0;               // how many of those words the device has
  std::vector<Launch> launches_;
  std::vector<void*> addresses_;
};

}  // namespace flatparams
