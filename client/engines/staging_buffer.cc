#include "client/engines/staging_buffer.h"

#include <sys/mman.h>

#include <cstring>

#include "client/base/fork.h"

namespace mtier::client {
namespace {

using Memory = StagedSegment::Memory;

// False if the chunk must go through a buffer.
bool MoveDirectly(const Chunk& chunk, Direction direction, int device) {
  if (!chunk.IsOnePiece()) return false;
  StagedSegment& segment = *chunk.segment;
  const std::span own(chunk.fragments.front().pointer, chunk.bytes);
  const auto move = [&](Memory memory) {
    direction == Direction::kRead ? segment.Read(chunk.ranges, own, memory)
                                  : segment.Write(chunk.ranges, own, memory);
  };
  if (device == kHost && segment.traits().takes_any_address) {
    move(Memory::kCpu);
    return true;
  }
  if (device == kHost && reinterpret_cast<uintptr_t>(own.data()) % kPageBytes == 0) {
    try {
      move(Memory::kCpu);
      return true;
    } catch (const Failure&) {
      return false;  // O_DIRECT cannot use all memory, such as some that a driver has mapped
    }
  }
  if (device == kHost || !segment.traits().takes_gpu_memory ||
      (direction == Direction::kRead && segment.Written(chunk.ranges) < chunk.bytes)) {
    return false;
  }
  OnGpu(device, [&] { move(Memory::kGpu); });
  return true;
}

}  // namespace

StagingBuffer::StagingBuffer(uint64_t bytes, Engine& gpu) : Segment(nullptr, bytes), gpu_(gpu) {
  const NoFork no_fork;
  mapping_ = std::make_unique<Mapping>(Mapping::kNoFile, bytes, Mapping::Access::kCopyOnWrite);
  // After a fork, copy-on-write would part these pages from a drive or GPU that is using them.
  madvise(mapping_->data(), bytes, MADV_DONTFORK);
  madvise(mapping_->data(), bytes, MADV_HUGEPAGE);
  long_lived_ = std::make_unique<wire::LongLivedMemory>(std::span(mapping_->data(), bytes));
  MappedAt(reinterpret_cast<uintptr_t>(mapping_->data()), kHost);
}

Extent StagingBuffer::GpuExtent(int device, uint64_t offset) {
  if (!std::exchange(tried_to_pin_, true))
    pinning_ = Pin(host(), size(), device, Access::kWritable);
  if (pinning_) return pinning_->GpuExtent(device, offset);
  return {address() + offset, size() - offset, true};
}

void StagingBuffer::Move(const Chunk& chunk, const Batch& batch) {
  if (!batch.cast && MoveDirectly(chunk, batch.direction, batch.device)) return;
  const std::span buffer(host(), chunk.bytes);
  if (batch.direction == Direction::kRead) {
    chunk.segment->Read(chunk.ranges, buffer, Memory::kCpu);
    Copy(chunk, batch);
  } else {
    FillGaps(chunk);
    Copy(chunk, batch);
    chunk.segment->Write(chunk.ranges, buffer, Memory::kCpu);
  }
}

// What the buffer held before must never be stored: the segment may become a public share.
void StagingBuffer::FillGaps(const Chunk& chunk) {
  const Chunk::Gaps gaps = chunk.FindGaps();
  for (const PageRange& run : gaps.shared) {
    const std::span part(host() + run.offset, run.length);
    const std::vector<PageRange> ranges = chunk.RangesAt(run.offset, run.length);
    if (chunk.segment->Written(ranges) > 0) {
      chunk.segment->Read(ranges, part, Memory::kCpu);
    } else {
      std::memset(part.data(), 0, part.size());
    }
  }
  for (const PageRange& run : gaps.padding) {
    std::memset(host() + run.offset, 0, run.length);
  }
}

void StagingBuffer::Copy(const Chunk& chunk, const Batch& whole) {
  if (whole.device == kHost) {
    for (const auto& [at, pointer, length, ends_block] : chunk.fragments) {
      whole.cast.OnHost(whole.direction, host() + at, pointer, length);
    }
    return;
  }
  Batch batch{
      .direction = whole.direction, .device = whole.device, .cast = whole.cast, .origin = this};
  for (const Chunk::Fragment& fragment : chunk.fragments) {
    batch.pieces.push_back({this, fragment.at, fragment.pointer, fragment.length});
  }
  gpu_.Submit(batch)->Finish();
}

}  // namespace mtier::client
