#include "client/allocator.h"

#include <algorithm>
#include <cstdio>

#include "client/engines/fences.h"
#include "client/session.h"

namespace mtier::client {
namespace {

// CU_STREAM_PER_THREAD, which is another stream on each thread.
void* const kPerThreadStream = reinterpret_cast<void*>(2);

}  // namespace

void* Allocator::Allocate(std::string_view bank, uint64_t size, const Stream& stream, Role role) {
  const bool capturing = IsCapturing(stream);
  if (capturing && role == Role::kSole) {
    Fail(Code::kUnsupported,
         "a CUDA graph is being captured, and replaying it would use memory that has since been "
         "freed. Give the graph a pool from mtier.cuda.mem_pool instead");
  }
  if (!capturing) FreePending();
  Arena& arena = session_.arena();
  BlockRequest request = {.bank = bank, .size = size, .device = stream.device, .addressable = true};
  if (!capturing && stream.handle != kPerThreadStream) request.stream = stream;
  const BlockId block = arena.chooser().Allocate(request);
  try {
    void* pointer = session_.View(block, stream.device);
    const Arena::Location place = arena.Locate(block);
    if (!capturing) place.segment->ProbePages(stream.device);
    if (const auto names = arena.chooser().Overflow(request, place.bank_id)) WarnOfOverflow(*names);
    const std::lock_guard lock(mutex_);
    live_[pointer] = {block, {{stream.handle, stream.device}}, capturing || role == Role::kPool};
    return pointer;
  } catch (...) {
    session_.Free(block, {});
    throw;
  }
}

// Its tensors may be many times slower there, and nothing else would show why.
void Allocator::WarnOfOverflow(const std::pair<std::string, std::string>& banks) {
  const std::lock_guard lock(mutex_);
  if (!warned_.insert(banks).second) return;
  std::fprintf(stderr,
               "mtier: bank %s is full, so some CUDA tensors are in bank %s, which may be slower. "
               "Enlarge it with mtierctl resize\n",
               Quote(banks.first).c_str(), Quote(banks.second).c_str());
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
