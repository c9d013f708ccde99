// Each block times one word. Atomics run in the L2 cache, so they take longer from the other side.
// They add 0, so memory that is in use may be probed.
#pragma once

#include "client/kernels/device/hardware.cuh"

extern "C" __global__ void mtier_kernel(const mtier::device::ProbeArguments arguments) {
  using namespace mtier::device;
  constexpr int kChain = 25;
  // The first round fills the caches, and other kernels can only slow one down.
  constexpr int kRounds = 4;
  if (threadIdx.x != 0) return;
  ProbeSample& sample = arguments.samples[blockIdx.x];
  auto* const word = reinterpret_cast<uint32_t*>(arguments.memory + sample.offset);
  const uint32_t sm = SmId();
  uint32_t last = 0;
  uint32_t quickest = ~0U;
  MTIER_KEEP_LOOP
  for (int round = 0; round < kRounds; ++round) {
    const auto start = static_cast<uint32_t>(clock64());
    MTIER_UNROLL
    for (int i = 0; i < kChain; ++i) last = atomicAdd(word, last & arguments.zero);
    quickest = Least(quickest, static_cast<uint32_t>(clock64()) - start);
  }
  sample.sm = sm;
  // A block that was preempted may have gone on elsewhere, and then has no answer.
  sample.cycles = SmId() == sm ? quickest / kChain + (last & arguments.zero) : 0;
}
