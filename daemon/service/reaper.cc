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

Reaper::Reaper(std::function<void(SegmentId)> lingering, std::function<void(SegmentId)> freed)
    : lingering_(std::move(lingering)),
      freed_(std::move(freed)),
      thread_(StartThread("reaper", [this] { Run(); })) {}

Reaper::~Reaper() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Reaper::Add(SegmentId id, std::shared_ptr<Segment> segment) {
  const std::lock_guard lock(mutex_);
  const Deadline now = Clock::now();
  due_.emplace(now, Ended{id, std::move(segment), now});
  changed_.notify_all();
}

void Reaper::Run() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    if (due_.empty()) {
      changed_.wait(lock);
      continue;
    }
    if (const Deadline next = due_.begin()->first; Clock::now() < next) {
      changed_.wait_until(lock, next);
      continue;
    }
    Ended ended = std::move(due_.extract(due_.begin()).mapped());
    lock.unlock();
    const Clock::duration age = Clock::now() - ended.since;
    ended.segment->End();
    // Another owner is a lease call that is still exporting it.
    if (ended.segment.use_count() == 1 && !ended.segment->InUse()) {
      ended.segment.reset();
      freed_(ended.id);
    } else if (age > kLingersAfter) {
      lingering_(ended.id);
    }
    lock.lock();
    if (ended.segment) {
      const auto pause = std::clamp(age / kAgePart, kShortestPause, kLongestPause);
      due_.emplace(Clock::now() + pause, std::move(ended));
    }
  }
}

}  // namespace mtier::daemon
