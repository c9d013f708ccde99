// Following the program's own work on a GPU. In a build without CUDA, each function throws Failure.
#pragma once

#include "client/segments/transfer.h"

namespace mtier::client {

/// Whether work put on `stream` now would go into a CUDA graph.
bool IsCapturing(const Stream& stream);

/// Work put on `stream` from now on follows `transfer`. Refuses if the stream is being captured.
void MakeStreamFollow(Transfer& transfer, const Stream& stream);

/// A transfer of nothing, which ends with the work now on `stream`. Refuses as MakeStreamFollow
/// does.
TransferPtr Fence(const Stream& stream);

// The next two take in every stream of the stream's GPU, which would spoil a capture on any of
// them. They refuse if `stream` is being captured, or a capture has been noted.

/// As Fence. It has a stream that follows it, unless the driver is older than CUDA 12.5.
TransferPtr FenceDevice(const Stream& stream);
void AwaitDevice(const Stream& stream);

/// A capture is about to begin, or has ended. The driver cannot be asked whether there is any.
void NoteCapture(bool begins);

}  // namespace mtier::client
