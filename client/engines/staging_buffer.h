// One worker's staging buffer, and its way of moving a chunk: the caller's memory to the buffer and
// on to the store, or back.
#pragma once

#include "client/engines/chunks.h"
#include "client/segments/gpu.h"
#include "common/mapping.h"
#include "common/wire/long_lived_memory.h"

namespace mtier::client {

/// A segment, so that the CUDA engine can copy to it. It takes memory only as far as it is used,
/// until a GPU needs it pinned. For one thread.
class StagingBuffer final : public Segment {
 public:
  /// `gpu` copies between a GPU and the buffer, and is never given a batch that must wait.
  StagingBuffer(uint64_t bytes, Engine& gpu);

  /// `batch` is the one that it was cut from. Throws Failure, and has stopped touching the caller's
  /// memory by then.
  void Move(const Chunk& chunk, const Batch& batch);

  Extent GpuExtent(int device, uint64_t offset) override;

 private:
  void FillGaps(const Chunk& chunk);
  void Copy(const Chunk& chunk, const Batch& whole);

  Engine& gpu_;
  std::unique_ptr<Mapping> mapping_;
  std::unique_ptr<wire::LongLivedMemory> long_lived_;
  std::unique_ptr<Pinning> pinning_;
  bool tried_to_pin_ = false;
};

}  // namespace mtier::client
