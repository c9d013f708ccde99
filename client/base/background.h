// What must not run on the caller's thread, and is not a copy. A process has one poller, which
// waits for descriptors, times and GPU events, and one work queue, which runs all that may block.
// The queue gains a thread whenever all are busy, so a silent peer holds up only its own task.
//
// The threads start when they are needed, and end with the last task. Each call here throws Failure
// if they cannot start, which is impossible while a task that was once scheduled has not stopped.
#pragma once

#include <functional>
#include <utility>

#include "common/clock.h"

namespace mtier::client {

/// A function that the work queue runs on request, never twice at once. Thread-safe.
class BackgroundTask {
 public:
  /// `body` throws nothing.
  explicit BackgroundTask(std::function<void()> body) : body_(std::move(body)) {}
  BackgroundTask(const BackgroundTask&) = delete;
  BackgroundTask& operator=(const BackgroundTask&) = delete;
  ~BackgroundTask() { Stop(); }

  /// Runs it at `when`, or as soon as `descriptor` is readable. One run serves all earlier
  /// requests.
  void Schedule(Deadline when = {}, int descriptor = -1);
  /// Waits for a run that has begun. There are no more.
  void Stop();

 private:
  friend class Poller;
  enum class State { kIdle, kQueued, kRunning };

  const std::function<void()> body_;
  // All under the poller's lock.
  Deadline due_ = Deadline::max();
  int descriptor_ = -1;
  State state_ = State::kIdle;
  bool stopped_ = false;
};

/// Runs `body` once, on the work queue. It throws nothing.
void RunInBackground(std::function<void()> body);

/// A GPU's stream, by device and handle, and an event's position there.
using EventOrder = std::pair<std::pair<int, void*>, uint64_t>;

/// Whether work waits for an event, or someone only wants to hear of it. Each poll takes the
/// driver's lock beside the program's own threads, so the second kind is polled seldom.
enum class Urgency { kWorkWaits, kWatched };

/// The poller calls `poll`, which must be quick, until it returns true. A stream's events end in
/// order, so mostly only the first of each stream is polled.
void PollUntilTrue(const EventOrder& order, Urgency urgency, std::function<bool()> poll);

}  // namespace mtier::client
