// One GPU's L2 cache: the side of each SM, and of each page that has been probed.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "client/kernels/classifier.h"

namespace mtier::kernels {

/// Thread-safe. Every call but Of and ForgetPages needs the device's DeviceScope.
class L2Cache {
 public:
  /// It lasts as long as the process.
  static L2Cache& Of(int device);

  explicit L2Cache(int device) : device_(device) {}

  /// The first call probes the GPU, and waits for the result.
  const Sides& sides();

  /// Does nothing where the sides are unclear.
  void ProbePages(uint64_t address, uint64_t bytes);
  void ForgetPages(uint64_t address);

  /// Does nothing unless the pages of the widest operand, at `address`, have been probed.
  void MakeSideAware(device::ElementwiseArguments& arguments, uint64_t address, uint64_t bytes,
                     CUstream stream, bool wrong_side);

 private:
  void PrepareProbe();
  ProbeTimer TimerFor(uint64_t memory);
  device::WorkQueues* QueuesFor(CUstream stream);

  const int device_;

  std::mutex probing_;
  std::optional<Sides> sides_;  // never changes once there are pages
  device::ProbeSample* samples_ = nullptr;
  CUdeviceptr own_page_ = 0;  // for finding the mask, and then for the queues

  std::mutex mutex_;
  std::map<uint64_t, std::vector<bool>> page_sides_;  // by the first page's address
  std::map<uint64_t, uint64_t> queue_slots_;          // by a stream's id
};

int SmCount(int device);

}  // namespace mtier::kernels
