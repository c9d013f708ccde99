// Copies between segments and GPU memory, on streams of its own so that they overlap the caller's
// kernels. Only events order them with the caller's streams and with each other.
#pragma once

#include <memory>

#include "client/engines/engine.h"

namespace mtier::client {

/// Does not load the driver until it is given a batch.
std::unique_ptr<Engine> NewCudaEngine();

/// Whether work put on `stream` now would go into a CUDA graph.
bool IsCapturing(const Stream& stream);

/// A transfer of nothing, which ends with the work now on `stream`.
TransferPtr Fence(const Stream& stream);

/// Waits for all the work on the stream's GPU. Refuses, as Fence does, during a capture.
void AwaitDevice(const Stream& stream);

}  // namespace mtier::client
