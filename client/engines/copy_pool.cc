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
// A lane is taken in this many steps, so that a late or slow thread leaves little undone.
constexpr uint64_t kStepsInLane = 8;
constexpr uint64_t kLeastStep = 64 * kKiB;
// Copies come in bursts, and a helper that has gone to sleep misses much of the next one.
constexpr auto kLinger = 100us;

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
struct Mover {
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

  void MoveAll(std::span<const CopyPool::Copy> copies) const {
    for (const CopyPool::Copy& copy : copies) Move(copy, 0, copy.length);
  }

  Direction direction;
  const Cast& cast;
  uint64_t total;
};

// Each copy is counted in whole units, so that it is cut only between them.
uint64_t Room(const CopyPool::Copy& copy) { return RoundUp(copy.length, Cast::kUnit); }

}  // namespace

// The copies laid end to end, and cut into a lane for each thread. A thread does its own lane
// first, which keeps the same bytes in the same cache from one copy to the next, and then others'.
class CopyPool::Job {
 public:
  Job(std::span<const Copy> copies, const Mover& mover, unsigned threads)
      : copies_(copies),
        mover_(mover),
        lanes_(static_cast<unsigned>(std::min<uint64_t>(threads, mover.total / kLeastStep))),
        lane_bytes_(RoundUp(mover.total / lanes_ + 1, 4 * kKiB)),
        step_(std::max(kLeastStep, RoundUp(lane_bytes_ / kStepsInLane, 4 * kKiB))) {
    ends_.reserve(copies.size());
    for (uint64_t end = 0; const Copy& copy : copies) ends_.push_back(end += Room(copy));
  }

  void Work(unsigned own) {
    for (unsigned turn = 0; turn < lanes_; ++turn) {
      const unsigned lane = (own + turn) % lanes_;
      const uint64_t end = std::min(mover_.total, (lane + 1) * lane_bytes_);
      for (uint64_t at = 0;
           (at = lane * lane_bytes_ + taken_[lane].bytes.fetch_add(step_)) < end;) {
        CopyRange(at, std::min(at + step_, end));
      }
    }
  }

 private:
  struct alignas(64) Cursor {
    std::atomic<uint64_t> bytes = 0;
  };

  void CopyRange(uint64_t at, uint64_t end) const {
    for (size_t i = std::upper_bound(ends_.begin(), ends_.end(), at) - ends_.begin(); at < end;
         ++i) {
      const uint64_t offset = Room(copies_[i]) - (ends_[i] - at);
      const uint64_t length = std::min(ends_[i], end) - at;
      mover_.Move(copies_[i], offset, std::min(length, copies_[i].length - offset));
      at += length;
    }
  }

  const std::span<const Copy> copies_;
  const Mover mover_;
  const unsigned lanes_;
  const uint64_t lane_bytes_;
  const uint64_t step_;
  std::vector<uint64_t> ends_;
  std::array<Cursor, kMostThreads> taken_;
};

unsigned CopyPool::DefaultThreads() {
  return CountVariable("MTIER_COPY_THREADS", std::min(UsableCpus(), kDefaultMostThreads),
                       kMostThreads);
}

CopyPool::~CopyPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void CopyPool::Run(std::span<const Copy> copies, Direction direction, const Cast& cast) {
  Mover mover = {direction, cast, 0};
  for (const Copy& copy : copies) mover.total += Room(copy);
  if (mover.total < kLeastShared) return mover.MoveAll(copies);
  // Another caller that has the helpers is filling the bus already.
  const std::unique_lock turn(turn_, std::try_to_lock);
  if (turn) StartHelpers();
  if (!turn || helpers_.empty()) return mover.MoveAll(copies);

  Job job(copies, mover, threads_);
  job_ = &job;
  {
    const std::lock_guard lock(mutex_);
    ++jobs_posted_;
  }
  posted_.notify_all();
  job.Work(0);
  // A helper counts itself in before it looks for the job, so none can reach it after this.
  job_ = nullptr;
  while (helping_ != 0) std::this_thread::yield();
}

void CopyPool::StartHelpers() {
  try {
    while (helpers_.size() + 1 < threads_) {
      helpers_.push_back(
          StartThread("mtier-copy", [this, lane = helpers_.size() + 1] { Help(lane); }));
    }
  } catch (const Failure&) {
    threads_ = helpers_.size() + 1;  // slower, and no less right
  }
}

void CopyPool::Help(unsigned lane) {
  for (uint64_t seen = 0; AwaitJob(seen);) {
    seen = jobs_posted_;
    ++helping_;
    if (Job* job = job_) job->Work(lane);
    --helping_;
  }
}

bool CopyPool::AwaitJob(uint64_t seen) {
  for (const Deadline until = Clock::now() + kLinger; Clock::now() < until;) {
    if (jobs_posted_ != seen) return true;
    std::this_thread::yield();
  }
  std::unique_lock lock(mutex_);
  posted_.wait(lock, [&] { return stopping_ || jobs_posted_ != seen; });
  return !stopping_;
}

}  // namespace mtier::client
