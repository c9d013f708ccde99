// Runs a kernel's warps on the host, on a model of SMs and of an L2 cache with two sides. Every
// function here is called with the driver's lock held.
#pragma once

#include <vector>

#include "tests/fake_cuda/memory.h"
#include "tests/fake_cuda/warp.h"

namespace fake_cuda {

using WarpFunction = void (*)(const void* arguments, Warp* warp);

/// `regions` are those that the arguments point into.
void RunGrid(WarpFunction function, const void* arguments, unsigned blocks, unsigned threads,
             const std::vector<RegionPtr>& regions);

/// Whether the byte at `offset` in device memory is on the side of `sm`.
bool IsNear(const Region& region, size_t offset, unsigned sm);

}  // namespace fake_cuda
