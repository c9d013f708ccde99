// The questions, in groups. Each group starts in a process of its own, with the driver loaded and
// not initialized. None asks anything whose answer CUDA leaves undefined.
#pragma once

namespace conformance {

// basics.cc
void AskLoader();
void AskDevice();
void AskContext();
void AskFork();

// vmm.cc
void AskVmm();
void AskCopyWithoutAccess();
void AskCopyToReadOnly();

// sharing.cc
void AskFdSharing();
void AskFabricSharing();
void AskIpcSharing();

// host.cc
void AskHostMemory();
void AskBatch();

// streams.cc
void AskStreams();
void AskCapture();

}  // namespace conformance
