#include "client/engines/copy_pool.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <cstring>

#include "client/base/variables.h"
#include "common/clock.h"
#include "common/failure.h"
#include "common/sizes.h"
#include "common/threads.h"

namespace mtier::client {
namespace {

using namespace std::chrono_literals;

constexpr unsigned kDefaultMostThreads = 8;
constexpr unsigned kMostThreads = 64;
// A stripe is taken in this many steps, so that a late or slow thread leaves little undone.
constexpr uint64_t kStepsInStripe = 8;
constexpr uint64_t kLeastStep = 64 * kKiB;
// Copies come in bursts, and a helper that has gone to sleep misses much of the next one.
constexpr auto kHelperSpin = 100us;

// So much will not stay in the cache, and is better written past it.
constexpr uint64_t kLeastStreamed = 32 * kMiB;

#if defined(__x86_64__)
// Ordinary stores first read each line that they overwrite, a third of the traffic. The C library
// avoids that only for one very large call, and a thread's step is much smaller.
[[gnu::target("avx2")]] void StreamBytes(std::byte* to, const std::byte* from, uint64_t length) {
  constexpr uint64_t kLine = 64;
  const uint64_t head = std::min(length, -reinterpret_cast<uintptr_t>(to) % kLine);
  const uint64_t tail = head + RoundDown(length - head, kLine);
  std::memcpy(to, from, head);
  for (uint64_t at = head; at < tail; at += sizeof(__m256i)) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at),
                        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at)));
  }
  std::memcpy(to + tail, from + tail, length - tail);
  _mm_sfence();
}
#endif

// What is done with the bytes of one batch.
struct ByteCopier {
  void Move(const CopyPool::Copy& copy, uint64_t offset, uint64_t length) const {
    std::byte* stored = copy.stored + offset;
    std::byte* own = copy.own + cast.OwnBytes(offset);
#if defined(__x86_64__)
    if (!cast && total >= kLeastStreamed && length >= kLeastStep &&
        __builtin_cpu_supports("avx2")) {
      const bool write = direction == Direction::kWrite;
      return StreamBytes(write ? stored : own, write ? own : stored, length);
    }
#endif
    cast.OnHost(direction, stored, own, length);
  }

  Direction direction;
  const Cast& cast;
  uint64_t total;
};

// Each copy is counted in whole units, so that it is cut only between them.
uint64_t Room(const CopyPool::Copy& copy) { return RoundUp(copy.length, Cast::kUnit); }

// The copies laid end to end, and cut into a stripe for each thread. A thread does its own stripe
// first, which keeps the same bytes in the same cache from one copy to the next, and then others'.
// A helper that comes after the end finds nothing to take, and so touches none of the caller's.
class StripedCopy {
 public:
  StripedCopy(std::span<const CopyPool::Copy> copies, const ByteCopier& copier, unsigned stripes)
      : copies_(copies),
        copier_(copier),
        stripes_(stripes),
        stripe_bytes_(RoundUp(copier.total / stripes + 1, 4 * kKiB)),
        step_(std::max(kLeastStep, RoundUp(stripe_bytes_ / kStepsInStripe, 4 * kKiB))) {
    ends_.reserve(copies.size());
    for (uint64_t end = 0; const auto& copy : copies) ends_.push_back(end += Room(copy));
  }

  void Work(unsigned own) {
    uint64_t copied = 0;
    for (unsigned turn = 0; turn < stripes_; ++turn) {
      const unsigned stripe = (own + turn) % stripes_;
      const uint64_t end = std::min(copier_.total, (stripe + 1) * stripe_bytes_);
      for (uint64_t at = 0;
           (at = stripe * stripe_bytes_ + taken_[stripe].bytes.fetch_add(step_)) < end;) {
        CopyRange(at, std::min(at + step_, end));
        copied += std::min(step_, end - at);
      }
    }
    copied_.bytes += copied;
  }

  bool done() const { return copied_.bytes == copier_.total; }

 private:
  struct alignas(64) Counter {
    std::atomic<uint64_t> bytes = 0;
  };

  void CopyRange(uint64_t at, uint64_t end) const {
    for (size_t i = std::ranges::upper_bound(ends_, at) - ends_.begin(); at < end; ++i) {
      const uint64_t offset = Room(copies_[i]) - (ends_[i] - at);
      const uint64_t length = std::min(ends_[i], end) - at;
      copier_.Move(copies_[i], offset, std::min(length, copies_[i].length - offset));
      at += length;
    }
  }

  const std::span<const CopyPool::Copy> copies_;
  const ByteCopier copier_;
  const unsigned stripes_;
  const uint64_t stripe_bytes_;
  const uint64_t step_;
  std::vector<uint64_t> ends_;
  std::array<Counter, kMostThreads> taken_;
  Counter copied_;
};

}  // namespace

unsigned CopyPool::DefaultThreads() {
  return CountVariable("MTIER_COPY_THREADS", std::min(UsableCpus(), kDefaultMostThreads),
                       kMostThreads);
}

CopyPool::CopyPool(unsigned threads)
    : threads_(threads), workers_("mtier-io", threads, kHelperSpin) {}

void CopyPool::Run(std::span<const Copy> copies, Direction direction, const Cast& cast) {
  ByteCopier copier = {direction, cast, 0};
  for (const Copy& copy : copies) copier.total += Room(copy);
  if (copier.total < kLeastShared || threads_ == 1) {
    for (const Copy& copy : copies) copier.Move(copy, 0, copy.length);
    return;
  }
  const unsigned helpers = std::min<uint64_t>(threads_, copier.total / kLeastStep) - 1;
  const auto striped = std::make_shared<StripedCopy>(copies, copier, helpers + 1);
  workers_.PostToIdle([striped, helpers](unsigned worker) { striped->Work(1 + worker % helpers); },
                      helpers);
  striped->Work(0);
  while (!striped->done()) std::this_thread::yield();
}

}  // namespace mtier::client
