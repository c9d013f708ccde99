#include "daemon/banks/host/reserve.h"

#include <algorithm>

#include "common/mapping.h"
#include "common/threads.h"

namespace mtier::daemon {
namespace {

using namespace std::chrono_literals;

// As large as the segments that clients ask for, short of a single larger tensor.
constexpr uint64_t kMaxPieceBytes = kGiB;
// What a lease cuts off a piece is thrown away, so one that needs under this part faults its own.
constexpr uint64_t kLeastUsefulPart = 16;
// A lease is followed by copies into it, which should have the cores and the memory bus.
constexpr auto kQuietTime = 250ms;
constexpr auto kShortagePause = 30s;
constexpr uint64_t kRefillStepBytes = 256 * kMiB;

}  // namespace

Reserve::~Reserve() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

void Reserve::Start() {
  thread_ = StartThread("reserve", [this] { Refill(); });
}

void Reserve::Resize(uint64_t target, uint64_t capacity) {
  std::vector<Pages> excess;  // freed after the lock is released
  const std::lock_guard lock(mutex_);
  target_ = target;
  capacity_ = capacity;
  excess = TakeExcess();
  changed_.notify_all();
}

Pages Reserve::Take(uint64_t size) {
  Pages taken;
  std::vector<Pages> excess;  // freed after the lock is released
  const std::lock_guard lock(mutex_);
  leased_ += size;
  auto piece = std::find_if(pieces_.begin(), pieces_.end(),
                            [size](const Pages& pages) { return pages.size >= size; });
  const bool too_large = piece != pieces_.end() && size * kLeastUsefulPart < piece->size;
  if ((piece == pieces_.end() || too_large) && piece != pieces_.begin()) --piece;
  if (piece != pieces_.end() && size * kLeastUsefulPart >= piece->size) {
    taken = std::move(*piece);
    pieces_.erase(piece);
  }
  excess = TakeExcess();
  resume_at_ = std::max(resume_at_, Clock::now() + kQuietTime);
  changed_.notify_all();
  return taken;
}

void Reserve::Count(uint64_t size) {
  std::vector<Pages> excess;  // freed after the lock is released
  const std::lock_guard lock(mutex_);
  leased_ += size;
  excess = TakeExcess();
}

void Reserve::Uncount(uint64_t size) {
  const std::lock_guard lock(mutex_);
  leased_ -= size;
  changed_.notify_all();
}

bool Reserve::Drop() {
  std::vector<Pages> dropped;
  const std::lock_guard lock(mutex_);
  dropped.swap(pieces_);
  resume_at_ = Clock::now() + kShortagePause;
  changed_.notify_all();
  return !dropped.empty();
}

uint64_t Reserve::ready_bytes() const {
  const std::lock_guard lock(mutex_);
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

std::vector<Pages> Reserve::TakeExcess() {
  std::vector<Pages> excess;
  while (Held() > Wanted()) {
    excess.push_back(std::move(pieces_.front()));
    pieces_.erase(pieces_.begin());
  }
  return excess;
}

void Reserve::Refill() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    if (Held() >= Wanted()) {
      changed_.wait(lock);
      continue;
    }
    if (Clock::now() < resume_at_) {
      changed_.wait_until(lock, resume_at_);
      continue;
    }
    // Growing the one short piece keeps the reserve in as few pieces as possible.
    const uint64_t missing = std::min(Wanted() - Held(), kRefillStepBytes);
    Pages piece;
    if (!pieces_.empty() && pieces_.front().size < kMaxPieceBytes) {
      piece = std::move(pieces_.front());
      pieces_.erase(pieces_.begin());
    }
    lock.unlock();
    try {
      pager_.Resize(piece, std::min(piece.size + missing, kMaxPieceBytes), 1);
    } catch (const std::exception&) {
      piece = {};
    }
    lock.lock();
    if (!piece.memfd) {
      resume_at_ = Clock::now() + kShortagePause;
      continue;
    }
    pieces_.insert(pieces_.begin(), std::move(piece));
    std::vector<Pages> excess = TakeExcess();
    lock.unlock();
    excess.clear();
    lock.lock();
  }
}

}  // namespace mtier::daemon
