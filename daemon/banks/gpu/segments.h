// The two ways to allocate GPU memory that another process can map.
#pragma once

#include <memory>

#include "common/cuda/driver.h"
#include "daemon/banks/bank.h"

namespace mtier::daemon {

/// Virtual memory, exportable as the CUmemAllocationHandleType bits in `handle_bits`. The daemon
/// never maps it, so it needs no CUDA context, which would cost half a gigabyte of the GPU.
std::unique_ptr<Segment> CreateVmmSegment(int device, unsigned handle_bits, uint64_t size);

uint64_t VmmGranularity(int device, unsigned handle_bits);

/// Why fabric handles do not work on `device`, or "". Tries one, since the device's attribute
/// shows what the hardware can do and not what this process may.
std::string FabricProblem(int device);

/// Smaller allocations share a backing block, all of which a legacy handle would expose.
inline constexpr uint64_t kIpcGranularity = uint64_t{2} << 20;

/// Legacy CUDA IPC. Needs a context in the daemon, and dies with it.
std::unique_ptr<Segment> CreateIpcSegment(int device, uint64_t size);

}  // namespace mtier::daemon
