// The work that the CUDA engine puts on a stream for a batch. All of it is in the ContextScope of
// the batch's device, and throws Failure.
#pragma once

#include <cuda.h>

#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "client/engines/engine.h"

namespace mtier::client {

/// As much of a piece as the GPU reaches at one address.
struct GpuCopy {
  Extent stored;
  CUdeviceptr own = 0;
  bool on_host = false;
};

std::vector<GpuCopy> PlanCopies(const Batch& batch);

/// For the copy engines, which leave the SMs alone. Reorders `copies`.
void QueueCopies(std::span<GpuCopy> copies, Direction direction, CUstream stream);

/// A cast is a kernel, which reads or writes the bank where it lies. Thread-safe. Destroy it only
/// when its work has ended.
class GpuCaster {
 public:
  ~GpuCaster();

  void Queue(std::span<const GpuCopy> copies, const Batch& batch, CUstream stream);

 private:
  void QueueThroughBuffer(const GpuCopy& copy, const Batch& batch, CUstream stream);

  std::mutex mutex_;
  // By device and stream, for host memory that is not pinned and so out of a kernel's reach.
  std::map<std::pair<int, CUstream>, CUdeviceptr> buffers_;
};

}  // namespace mtier::client
