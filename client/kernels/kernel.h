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

struct LaunchShape {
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

  /// Known once it has been created or loaded.
  device::Signature signature() const { return {signature_}; }

  /// Call both in the device's DeviceScope. `arguments` is the kernel's struct in arguments.cuh.
  CUfunction Load(int device);
  void Launch(int device, LaunchShape shape, CUstream stream, void* arguments);

 private:
  const Image& ImageFor(int architecture);  // with the lock held

  const Program program_;
  std::atomic<uint64_t> signature_ = 0;
  std::mutex mutex_;
  std::map<int, Image> images_;          // by architecture
  std::map<int, CUfunction> functions_;  // by device
};

}  // namespace mtier::kernels
