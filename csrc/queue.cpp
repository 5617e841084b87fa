#include "queue.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <stdexcept>

namespace flatparams {
namespace {

// CUDA takes up to 64 KB from ordinary host memory into the stream itself, without waiting for the device.
constexpr size_t kWordsPerCopy = (64 << 10) / sizeof(int64_t);
constexpr size_t kSpareArguments = 7;
constexpr int kMaxDynamicSharedBytes = 8;  // a CUfunction_attribute

void* symbol(const char* name) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  void* found = library ? dlsym(library, name) : nullptr;
  if (!found) throw std::runtime_error(std::string("CUDA's driver, libcuda.so.1, is missing or has no ") + name);
  return found;
}

// A function of the driver, which throws where that returns an error. Handles are passed as integers.
template <class... Arguments>
class Entry {
 public:
  explicit Entry(const char* name) : name_(name), function_(reinterpret_cast<int (*)(Arguments...)>(symbol(name))) {}

  void operator()(Arguments... arguments) const {
    int error = function_(arguments...);
    if (!error) return;
    const char* text = nullptr;
    reinterpret_cast<int (*)(int, const char**)>(symbol("cuGetErrorString"))(error, &text);
    throw std::runtime_error(std::string("CUDA error in ") + name_ + ": " + (text ? text : "unknown"));
  }

 private:
  const char* name_;
  int (*function_)(Arguments...);
};

struct Driver {
  Entry<uintptr_t*> current_context{"cuCtxGetCurrent"}, pop_context{"cuCtxPopCurrent_v2"};
  Entry<uintptr_t> push_context{"cuCtxPushCurrent_v2"};
  Entry<int*> current_device{"cuCtxGetDevice"};
  Entry<uintptr_t*, int> retain_context{"cuDevicePrimaryCtxRetain"};
  Entry<int> release_context{"cuDevicePrimaryCtxRelease_v2"};
  Entry<uintptr_t*, const void*> load_module{"cuModuleLoadData"};
  Entry<uintptr_t*, uintptr_t, const char*> find_function{"cuModuleGetFunction"};
  Entry<uintptr_t, int, int> set_attribute{"cuFuncSetAttribute"};
  Entry<uintptr_t, int*> capture_status{"cuStreamIsCapturing"};
  Entry<uintptr_t, const void*, size_t, uintptr_t> copy{"cuMemcpyHtoDAsync_v2"};
  Entry<uintptr_t, unsigned char, size_t, uintptr_t> fill{"cuMemsetD8Async"};
  Entry<uintptr_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, uintptr_t, void**, void**>
      launch{"cuLaunchKernel"};
};

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

// Makes a device current for a while, if this thread has another or none yet.
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    uintptr_t context = 0;
    int current = -1;
    driver().current_context(&context);
    if (context) driver().current_device(&current);
    if (current == device) return;
    driver().retain_context(&context, device);
    driver().push_context(context);
    pushed_ = true;
  }

  ~OnDevice() noexcept(false) {
    uintptr_t context;
    if (!pushed_ || std::uncaught_exceptions()) return;
    driver().pop_context(&context);
    driver().release_context(device_);
  }

 private:
  int device_;
  bool pushed_ = false;
};

}  // namespace

uintptr_t load_function(int device, nb::bytes code, const std::string& name, int shared_bytes) {
  OnDevice current(device);
  uintptr_t module, function;
  driver().load_module(&module, code.data());
  driver().find_function(&function, module, name.c_str());
  driver().set_attribute(function, kMaxDynamicSharedBytes, shared_bytes);
  return function;
}

bool capturing(uintptr_t stream) {
  int status = 0;
  if (stream) driver().capture_status(stream, &status);
  return status != 0;
}

Queue::Queue(int device, uintptr_t stream, uintptr_t frame, size_t capacity, uintptr_t reduced,
             const std::vector<LaunchRow>& launches)
    : device_(device), stream_(stream), frame_(frame), reduced_(reduced), uploaded_(capacity) {
  for (const LaunchRow& row : launches) launches_.push_back(prepared(row));
}

Queue::Launch Queue::prepared(const LaunchRow& row) const {
  const auto& [pass, function, programs, threads, shared_bytes, arguments] = row;
  uintptr_t loaded = device_ == kInterpreter ? 0 : nb::cast<uintptr_t>(function);
  Launch launch{pass, loaded, function, programs, threads, shared_bytes, arguments, arguments.size()};
  launch.arguments.resize(launch.given + kSpareArguments);
  return launch;
}

// Sends the stretch that differs from what the device has: often nothing, or only the scalars.
void Queue::upload(const std::vector<int64_t>& frame) {
  if (frame.size() > uploaded_.size()) throw std::length_error("the frame outgrew its queue");
  size_t known = std::min(known_, frame.size()), begin = 0, end = frame.size();
  while (begin < known && frame[begin] == uploaded_[begin]) ++begin;
  while (end > begin && end <= known && frame[end - 1] == uploaded_[end - 1]) --end;
  std::copy(frame.begin() + begin, frame.begin() + end, uploaded_.begin() + begin);
  known_ = 0;
  for (size_t at = begin; at < end; at += kWordsPerCopy) {
    uintptr_t target = frame_ + at * sizeof(int64_t);
    size_t bytes = std::min(kWordsPerCopy, end - at) * sizeof(int64_t);
    if (device_ == kInterpreter) std::memcpy(reinterpret_cast<void*>(target), &uploaded_[at], bytes);
    else driver().copy(target, &uploaded_[at], bytes, stream_);
  }
  known_ = frame.size();
}

void Queue::submit(const Call& call, size_t first, size_t last, bool begins) {
  // A launch waits when the stream is full.
  std::optional<nb::gil_scoped_release> unlocked;
  std::optional<OnDevice> current;
  if (device_ != kInterpreter) unlocked.emplace(), current.emplace(device_);
  if (begins) {
    upload(call.frame());
    size_t bytes = call.reduced.size() * sizeof(double);
    if (bytes && device_ == kInterpreter) std::memset(reinterpret_cast<void*>(reduced_), 0, bytes);
    else if (bytes) driver().fill(reduced_, 0, bytes, stream_);
  }
  for (Launch& launch : launches_)
    if (launch.pass >= first && launch.pass < last) enqueue(launch);
}

void Queue::launch(const LaunchRow& row) {
  Launch launch = prepared(row);
  std::optional<nb::gil_scoped_release> unlocked;
  std::optional<OnDevice> current;
  if (device_ != kInterpreter) unlocked.emplace(), current.emplace(device_);
  enqueue(launch);
}

void Queue::enqueue(Launch& launch) {
  if (device_ == kInterpreter) {
    nb::list arguments;
    for (size_t i = 0; i < launch.given; ++i) arguments.append(launch.arguments[i]);
    launch.interpret(launch.programs, arguments);
    return;
  }
  addresses_.clear();
  for (int64_t& argument : launch.arguments) addresses_.push_back(&argument);
  driver().launch(launch.function, launch.programs, 1, 1, launch.threads, 1, 1, launch.shared_bytes, stream_,
                  addresses_.data(), nullptr);
}

}  // namespace flatparams
