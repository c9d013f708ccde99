// One worker's staging buffer, and its way of moving a chunk: the caller's memory to the buffer and
// on to the store, or back.
#pragma once

#include <memory>

#include "client/engines/chunks.h"

namespace mtier::client {

/// For one thread.
class Stage {
 public:
  /// `gpu` copies between a GPU and the buffer, and is never given a batch that must wait.
  Stage(uint64_t bytes, Engine& gpu);
  ~Stage();

  /// `batch` is the one that it was cut from. Throws Failure, and has stopped touching the caller's
  /// memory by then.
  void Move(const Chunk& chunk, const Batch& batch);

 private:
  class Buffer;

  static bool MoveDirectly(const Chunk& chunk, Direction direction, int device);
  void FillGaps(const Chunk& chunk);
  void Copy(const Chunk& chunk, const Batch& whole);

  Engine& gpu_;
  std::unique_ptr<Buffer> buffer_;
};

}  // namespace mtier::client
