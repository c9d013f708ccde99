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

/// Thread-safe. But for Of and ForgetPages, call it in the device's DeviceScope.
class L2 {
 public:
  /// It lasts as long as the process.
  static L2& Of(int device);

  explicit L2(int device) : device_(device) {}

  /// Probes the first time, and waits for that.
  const Sides& sides();

  /// Does nothing where the sides are unclear.
  void ProbePages(uint64_t address, uint64_t bytes);
  void ForgetPages(uint64_t address);

  /// Makes a launch on `stream` side-aware, if it can be, by the memory of its widest operand.
  /// Never probes.
  void Guide(device::ElementwiseArguments& arguments, uint64_t address, uint64_t bytes,
             CUstream stream, bool wrong_side);

 private:
  void Equip();
  Timer TimerFor(uint64_t memory);
  device::Tickets* TicketsFor(CUstream stream);

  const int device_;

  std::mutex probing_;
  std::optional<Sides> sides_;  // never changes once there are pages
  device::ProbeSample* samples_ = nullptr;
  CUdeviceptr own_page_ = 0;  // for finding the mask, and then for the tickets

  std::mutex mutex_;
  std::map<uint64_t, std::vector<bool>> page_sides_;  // by the first page's address
  std::map<uint64_t, uint64_t> ticket_slots_;         // by a stream's id
};

int SmCount(int device);

}  // namespace mtier::kernels
