#include "daemon/agent/staging.h"

#include <sys/mman.h>

#include "common/checksums.h"
#include "common/mapping.h"
#include "daemon/agent/caller.h"

namespace mtier::daemon::agent {

Turnstile::Pass::Pass(Turnstile& turnstile, const GivenUp& given_up) : turnstile_(turnstile) {
  std::unique_lock lock(turnstile.mutex_);
  auto& queue = turnstile.queue_;
  const auto place = queue.emplace(queue.end());
  bool wanted = true;
  while (wanted && (place != queue.begin() || turnstile.free_ == 0)) {
    place->wait_for(lock, kWaitSlice);
    wanted = !given_up();
  }
  queue.erase(place);
  if (wanted) --turnstile.free_;
  turnstile.WakeNext();
  if (!wanted) throw wire::Broken("the request was given up");
}

Turnstile::Pass::~Pass() {
  const std::lock_guard lock(turnstile_.mutex_);
  ++turnstile_.free_;
  turnstile_.WakeNext();
}

void Turnstile::WakeNext() {
  if (free_ > 0 && !queue_.empty()) queue_.front().notify_one();
}

Staging::Buffer::Buffer(Staging& staging, const GivenUp& given_up)
    : staging_(staging), pass_(staging.turnstile_, given_up), memory_(staging.Take()) {}

Staging::Buffer::~Buffer() {
  const std::lock_guard lock(staging_.mutex_);
  staging_.idle_.push_back(std::move(memory_));
}

Staging::Memory Staging::Take() {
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
