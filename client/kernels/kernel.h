// A program, and what it has been compiled to and loaded as. Kernels last as long as the process,
// since unloading one would wait for the GPU.
#pragma once

#include <cuda.h>

#include <atomic>
#include <map>
#include <mutex>
#include <string_view>

#include "client/kernels/cache.h"
#include "client/kernels/device/arguments.cuh"

namespace mtier::kernels {

struct Shape {
  unsigned blocks = 0;
  unsigned threads = 0;
};

/// Thread-safe. Each function throws Failure.
class Kernel {
 public:
  /// Compiles a user's text, and returns its id.
  static uint64_t Create(std::string_view source, int architecture);
  static Kernel& Find(uint64_t id);

  /// These are compiled when first used. The arguments are as for their programs.
  static Kernel& Copy(int unit_bytes);
  static Kernel& Cast(mtier_dtype to, mtier_dtype from);
  static Kernel& Probe();

  explicit Kernel(Program program) : program_(std::move(program)) {}

  /// Once it has been created or loaded.
  device::Signature signature() const { return {signature_}; }

  /// Both in the device's DeviceScope.
  CUfunction Load(int device);
  template <typename Arguments>
  void Launch(int device, Shape shape, CUstream stream, Arguments& arguments) {
    Queue(Load(device), shape, stream, &arguments);
  }

 private:
  const Image& ImageFor(int architecture);  // with the lock held
  static void Queue(CUfunction function, Shape shape, CUstream stream, void* arguments);

  const Program program_;
  std::atomic<uint64_t> signature_ = 0;
  std::mutex mutex_;
  std::map<int, Image> images_;          // by architecture
  std::map<int, CUfunction> functions_;  // by device
};

}  // namespace mtier::kernels
