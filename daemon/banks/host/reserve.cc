#include "daemon/banks/host/reserve.h"

#include <algorithm>

#include "common/mapping.h"
#include "common/threads.h"

namespace mtier::daemon {
namespace {

using namespace std::chrono_literals;

// As large as the segments that clients ask for, short of a single larger tensor.
constexpr uint64_t kMaxPieceBytes = kGiB;
// The rest of a piece is thrown away. So a lease under 1/16 of a piece faults its own pages.
constexpr uint64_t kLeastUsefulPart = 16;
// A lease is followed by copies into it, which should have the cores and the memory bus.
constexpr auto kQuietTime = 250ms;
constexpr auto kShortagePause = 30s;
constexpr uint64_t kRefillStepBytes = 256 * kMiB;

}  // namespace

Reserve::~Reserve() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

void Reserve::Start() {
  thread_ = StartThread("reserve", [this] { Refill(); });
}

void Reserve::Resize(uint64_t target, uint64_t capacity) {
  const MutexLock lock(mutex_);
  target_ = target;
  capacity_ = capacity;
  Rebalance();
}

Pages Reserve::Take(uint64_t size) {
  const MutexLock lock(mutex_);
  leased_ += size;
  const auto worth_cutting = [size](const Pages& one) {
    return size * kLeastUsefulPart >= one.size;
  };
  auto piece = std::ranges::find_if(pieces_, [size](const Pages& one) { return one.size >= size; });
  if ((piece == pieces_.end() || !worth_cutting(*piece)) && piece != pieces_.begin()) --piece;
  Pages taken = piece != pieces_.end() && worth_cutting(*piece) ? Extract(piece) : Pages();
  resume_at_ = std::max(resume_at_, Clock::now() + kQuietTime);
  Rebalance();
  return taken;
}

void Reserve::Count(uint64_t size) {
  const MutexLock lock(mutex_);
  leased_ += size;
  Rebalance();
}

void Reserve::Uncount(uint64_t size) {
  const MutexLock lock(mutex_);
  leased_ -= size;
  changed_.notify_all();
}

bool Reserve::Drop() {
  const MutexLock lock(mutex_);
  resume_at_ = Clock::now() + kShortagePause;
  const bool had_pages = busy_ > 0 || !pieces_.empty();
  while (busy_ > 0 || !pieces_.empty()) {
    if (busy_ > 0) {
      changed_.wait(mutex_);
    } else {
      FreeSmallest();
    }
  }
  return had_pages;
}

uint64_t Reserve::ready_bytes() const {
  const MutexLock lock(mutex_);
  return Held();
}

uint64_t Reserve::Wanted() const {
  return RoundDown(std::min(target_, capacity_ - std::min(capacity_, leased_)), kHugePageBytes);
}

uint64_t Reserve::Held() const {
  uint64_t held = 0;
  for (const Pages& piece : pieces_) held += piece.size;
  return held;
}

Pages Reserve::Extract(std::vector<Pages>::iterator piece) {
  Pages extracted = std::move(*piece);
  pieces_.erase(piece);
  return extracted;
}

void Reserve::Rebalance() {
  changed_.notify_all();
  while (Held() > Wanted()) FreeSmallest();
}

void Reserve::FreeSmallest() {
  Pages piece = Extract(pieces_.begin());
  Unlocked([&] { piece = {}; });
}

void Reserve::Unlocked(const std::function<void()>& work) {
  ++busy_;
  {
    const MutexUnlock unlock(mutex_);
    work();
  }
  --busy_;
  changed_.notify_all();
}

void Reserve::Refill() {
  const MutexLock lock(mutex_);
  while (!stopping_) {
    if (Held() >= Wanted()) {
      changed_.wait(mutex_);
      continue;
    }
    if (const Deadline resume_at = resume_at_; Clock::now() < resume_at) {
      changed_.wait_until(mutex_, resume_at);
      continue;
    }
    // Growing the one short piece keeps the reserve in as few pieces as possible.
    const uint64_t missing = std::min(Wanted() - Held(), kRefillStepBytes);
    const bool has_short = !pieces_.empty() && pieces_.front().size < kMaxPieceBytes;
    Pages piece = has_short ? Extract(pieces_.begin()) : Pages();
    if (Grow(piece, missing)) {
      pieces_.insert(pieces_.begin(), std::move(piece));
      Rebalance();
    } else {
      resume_at_ = Clock::now() + kShortagePause;
    }
  }
}

bool Reserve::Grow(Pages& piece, uint64_t bytes) {
  Unlocked([&] {
    try {
      allocator_.Resize(piece, std::min(piece.size + bytes, kMaxPieceBytes), 1);
    } catch (const std::exception&) {
      piece = {};
    }
  });
  return piece.size > 0;
}

}  // namespace mtier::daemon
