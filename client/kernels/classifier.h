// Reads the sides of the L2 cache off the probe's timings. It makes no CUDA call.
//
// Nothing is assumed of the GPU but that sides, if it has them, are 4 KiB wide. A wrong answer
// would cost power and never a result, so where the timings are unclear it just says so.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/kernels/device/arguments.cuh"

namespace mtier::kernels {

/// Times each sample's word, from whichever SM its block lands on, and fills in the rest.
using ProbeTimer = std::function<void(std::span<device::ProbeSample>)>;

/// The usual cycles for a word on an SM's own side, and on the other.
struct Clusters {
  /// Empty for a time that fits neither cluster.
  std::optional<bool> IsFar(double cycles) const;

  double near = 0;
  double far = 0;
};

/// Empty unless there clearly are two.
std::optional<Clusters> FindClusters(std::vector<double> cycles);

struct Sides {
  bool clear() const { return unclear.empty(); }

  /// Why the sides are not known, or empty. The mask and every side are then 0.
  std::string unclear;
  /// By SM. The first is on side 0.
  std::vector<uint8_t> sm_sides;
  uint32_t mask = 0;
  Clusters clusters;
};

/// The timer's offsets are in one page.
Sides FindSides(int sm_count, const ProbeTimer& timer);

/// The side on which each page starts; empty if that is unclear. The offsets are from the first.
std::vector<bool> FindPageSides(const Sides& sides, uint64_t pages, const ProbeTimer& timer);

}  // namespace mtier::kernels
