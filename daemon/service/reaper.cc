#include "daemon/service/reaper.h"

#include "common/threads.h"

namespace mtier::daemon {
namespace {

using namespace std::chrono_literals;

// The kernel has no notice for the last mapping going, so a held segment is looked at again after
// this part of its age, within these bounds.
constexpr int kAgePart = 4;
constexpr Clock::duration kShortestPause = 1ms;
constexpr Clock::duration kLongestPause = 1s;
constexpr auto kLingersAfter = 3s;

}  // namespace

SegmentReaper::~SegmentReaper() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
    mutex_.Notify();
  }
  if (thread_.joinable()) thread_.join();
}

void SegmentReaper::Start() {
  thread_ = StartThread("reaper", [this] {
    const MutexLock lock(mutex_);
    while (!stopping_) {
      const Deadline next = NextDue();
      mutex_.Await(next, [&]() REQUIRES(mutex_) { return stopping_ || NextDue() < next; });
      const MutexUnlock unlock(mutex_);
      ReapDue();
    }
  });
}

void SegmentReaper::Add(SegmentId id, std::shared_ptr<Segment> segment) {
  const MutexLock lock(mutex_);
  const Deadline now = Clock::now();
  due_.emplace(now, Ended{id, std::move(segment), now});
  mutex_.Notify();
}

void SegmentReaper::ReapDue() {
  const MutexLock lock(mutex_);
  while (!stopping_ && NextDue() <= Clock::now()) {
    Ended ended = std::move(due_.extract(due_.begin()).mapped());
    const Clock::duration age = Clock::now() - ended.since;
    {
      const MutexUnlock unlock(mutex_);
      ended.segment->End();
      // Another owner is a call that is still exporting it.
      if (ended.segment.use_count() == 1 && !ended.segment->InUse()) ended.segment.reset();
      if (!ended.segment || age > kLingersAfter) outcome_(ended.id, !ended.segment);
    }
    if (!ended.segment) continue;
    const auto pause = std::clamp(age / kAgePart, kShortestPause, kLongestPause);
    due_.emplace(Clock::now() + pause, std::move(ended));
  }
}

}  // namespace mtier::daemon
