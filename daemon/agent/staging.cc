#include "daemon/agent/staging.h"

#include <sys/mman.h>

#include "common/checksums.h"
#include "common/mapping.h"
#include "daemon/agent/sockets.h"

namespace mtier::daemon::agent {

FairSemaphore::Permit::Permit(FairSemaphore& semaphore, const GivenUp& given_up)
    : semaphore_(semaphore) {
  std::unique_lock lock(semaphore.mutex_);
  auto& queue = semaphore.queue_;
  const auto place = queue.emplace(queue.end());
  bool wanted = true;
  while (wanted && (place != queue.begin() || semaphore.free_ == 0)) {
    place->wait_for(lock, kWaitSlice);
    wanted = !given_up();
  }
  queue.erase(place);
  if (wanted) --semaphore.free_;
  semaphore.WakeNext();
  if (!wanted) throw wire::Broken("the request was given up");
}

FairSemaphore::Permit::~Permit() {
  const std::lock_guard lock(semaphore_.mutex_);
  ++semaphore_.free_;
  semaphore_.WakeNext();
}

void FairSemaphore::WakeNext() {
  if (free_ > 0 && !queue_.empty()) queue_.front().notify_one();
}

StagingPool::Buffer::Buffer(StagingPool& staging, const GivenUp& given_up)
    : staging_(staging), permit_(staging.semaphore_, given_up), memory_(staging.Take()) {}

StagingPool::Buffer::~Buffer() {
  const std::lock_guard lock(staging_.mutex_);
  staging_.idle_.push_back(std::move(memory_));
}

StagingPool::Memory StagingPool::Take() {
  const std::lock_guard lock(mutex_);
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
  return {static_cast<std::byte*>(made), std::free};
}

}  // namespace mtier::daemon::agent
