#include "daemon/agent/staging.h"

#include <sys/mman.h>

#include "common/checksums.h"
#include "common/mapping.h"
#include "common/wire/wire.h"

namespace mtier::daemon::agent {

FairSemaphore::Permit FairSemaphore::Acquire(const Cancelled& cancelled) {
  const MutexLock lock(mutex_);
  const auto place = queue_.emplace(queue_.end());
  bool wanted = true;
  while (wanted && (place != queue_.begin() || free_ == 0)) {
    place->wait_for(mutex_, kWaitSlice);
    wanted = !cancelled();
  }
  queue_.erase(place);
  if (wanted) --free_;
  WakeNext();
  if (!wanted) throw wire::Broken("the request was given up");
  return Permit(this);
}

void FairSemaphore::Release::operator()(FairSemaphore* semaphore) const {
  const MutexLock lock(semaphore->mutex_);
  ++semaphore->free_;
  semaphore->WakeNext();
}

void FairSemaphore::WakeNext() {
  if (free_ > 0 && !queue_.empty()) queue_.front().notify_one();
}

StagingPool::Buffer::~Buffer() {
  const MutexLock lock(pool_.mutex_);
  pool_.idle_.push_back(std::move(memory_));
}

StagingPool::Memory StagingPool::Take() {
  const MutexLock lock(mutex_);
  if (!idle_.empty()) {
    Memory memory = std::move(idle_.back());
    idle_.pop_back();
    return memory;
  }
  // Direct I/O pins a huge page in one step, and gives the drive one piece.
  const bool huge = bytes_ % kHugePageBytes == 0;
  void* made = std::aligned_alloc(huge ? kHugePageBytes : kPageBytes, bytes_);
  if (made == nullptr) throw wire::Broken("there is no memory for a staging buffer");
  if (huge) madvise(made, bytes_, MADV_HUGEPAGE);
  Memory memory = {{static_cast<std::byte*>(made), std::free}};
  memory.long_lived =
      std::make_unique<wire::LongLivedMemory>(std::span(memory.bytes.get(), bytes_));
  return memory;
}

}  // namespace mtier::daemon::agent
