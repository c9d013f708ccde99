#include "client/allocator.h"

#include <algorithm>

#include "client/engines/cuda_engine.h"
#include "client/session.h"

namespace mtier::client {

void* Allocator::Allocate(std::string_view bank, uint64_t size, const Stream& stream, Role role) {
  const bool capturing = IsCapturing(stream);
  if (capturing && role == Role::kSole) {
    Fail(Code::kUnsupported,
         "a CUDA graph is being captured, and replaying it would use memory that has since been "
         "freed. Give the graph a pool from mtier.cuda.mem_pool instead");
  }
  if (!capturing) FreePending();
  Arena& arena = session_.arena();
  const BlockId block =
      arena.Allocate({.bank = bank, .size = size, .device = stream.device, .addressable = true});
  try {
    void* pointer = session_.View(block, stream.device);
    if (!capturing) arena.Locate(block).segment->ProbePages(stream.device);
    const std::lock_guard lock(mutex_);
    live_[pointer] = {block, {{stream.handle, stream.device}}, capturing || role == Role::kPool};
    return pointer;
  } catch (...) {
    session_.Free(block, {});
    throw;
  }
}

void Allocator::RecordStream(void* pointer, void* stream) {
  const std::lock_guard lock(mutex_);
  const auto found = live_.find(pointer);
  if (found == live_.end()) return;
  std::vector<mtier_stream>& streams = found->second.streams;
  if (std::ranges::count(streams, stream, &mtier_stream::handle) == 0) {
    streams.push_back({stream, streams.front().device});
  }
}

void Allocator::Free(void* pointer, void* stream) {
  RecordStream(pointer, stream);
  {
    const std::lock_guard lock(mutex_);
    if (auto found = live_.extract(pointer)) pending_.push_back(std::move(found.mapped()));
  }
  FreePending();
}

void Allocator::FreePending() {
  std::unique_lock lock(mutex_);
  std::vector<Allocation> freed = std::exchange(pending_, {});
  lock.unlock();
  for (Allocation& allocation : freed) {
    try {
      const mtier_stream& own = allocation.streams.front();
      if (allocation.on_any_stream) AwaitDevice({own.handle, own.device});
      session_.Free(allocation.block, allocation.streams);
    } catch (const Failure& failure) {
      // Any other failure is for good, and a block that cannot be fenced is best never used again.
      if (failure.code() != Code::kUnsupported) continue;
      const std::lock_guard relock(mutex_);
      pending_.push_back(std::move(allocation));
    }
  }
}

}  // namespace mtier::client
