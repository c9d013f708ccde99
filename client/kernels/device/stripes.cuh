// Hands each stripe, 4 KiB of the widest operand, to exactly one warp.
//
// The plain kernel deals them out in turn. The side-aware one has a queue for each side, which
// holds one stripe of every pair: a warp empties its own side's, and then helps with the other. So
// neither where blocks land, nor what the mask and the tables say, can change what is covered.
#pragma once

#include "client/kernels/device/hardware.cuh"

namespace mtier::device {

/// Every lane of a warp makes one, and calls it in step with the others.
class StripeScheduler {
 public:
  /// `stripes` is even.
  MTIER_DEVICE StripeScheduler(const ElementwiseArguments& arguments, int64_t stripes)
      : arguments_(arguments), stripes_(stripes) {
    if (arguments.queues == nullptr) {
      next_ = ThreadInGrid() / kWarp;
    } else {
      side_ = __shfl_sync(kAllLanes, arguments.sm_sides.Get(SmId() % kMaxSms), 0);
    }
  }

  /// Negative when there are no more, after which it must not be called.
  MTIER_DEVICE int64_t Next() {
    if (arguments_.queues == nullptr) {
      const int64_t stripe = next_;
      next_ += ThreadsInGrid() / kWarp;
      return stripe < stripes_ ? stripe : -1;
    }
    while (true) {
      const uint32_t taken = IsFirstLane() ? atomicAdd(&arguments_.queues->taken[side_], 1U) : 0;
      const int64_t pair = __shfl_sync(kAllLanes, taken, 0);
      if (2 * pair < stripes_) return 2 * pair + (SideOfPair(pair) ^ side_);
      if (helping_) break;
      helping_ = true;
      side_ ^= 1;
    }
    if (IsFirstLane()) Leave();
    return -1;
  }

 private:
  static constexpr uint32_t kAllLanes = 0xFFFFFFFF;

  MTIER_DEVICE static bool IsFirstLane() { return threadIdx.x % kWarp == 0; }

  // The side of its first stripe.
  MTIER_DEVICE uint32_t SideOfPair(int64_t pair) const {
    const uint64_t offset = arguments_.first_pair_offset + pair * kPairBytes;
    return arguments_.page_sides.Get(offset / kGpuPageBytes % kMaxPages) ^
           (__popc(static_cast<uint32_t>(offset) & arguments_.mask) & 1);
  }

  // The last warp resets the queues for the stream's next launch.
  MTIER_DEVICE void Leave() const {
    WorkQueues& queues = *arguments_.queues;
    __threadfence();
    if (atomicAdd(&queues.finished_warps, 1U) + 1 < ThreadsInGrid() / kWarp) return;
    __threadfence();
    atomicExch(&queues.taken[0], 0U);
    atomicExch(&queues.taken[1], 0U);
    atomicExch(&queues.finished_warps, 0U);
  }

  const ElementwiseArguments& arguments_;
  const int64_t stripes_;
  int64_t next_ = 0;
  uint32_t side_ = 0;
  bool helping_ = false;
};

}  // namespace mtier::device
