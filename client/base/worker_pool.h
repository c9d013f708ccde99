#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

#include "common/clock.h"

namespace mtier::client {

/// Threads that run tasks. Another starts whenever all are busy, up to a limit. Thread-safe.
class WorkerPool {
 public:
  /// The queues take turns, so that neither a prefetch nor a caller who is waiting is held up by
  /// all the offloads before it.
  enum class Queue { kAwaited, kReads, kWrites };
  /// Throws nothing. Workers are numbered from 0.
  using Task = std::function<void(unsigned worker)>;

  /// A worker that runs out of tasks spins for `spin` before it sleeps.
  WorkerPool(const char* name, unsigned most_workers, Clock::duration spin = {})
      : name_(name), most_workers_(most_workers), spin_(spin) {}
  /// Waits for the tasks.
  ~WorkerPool();

  /// Throws Failure if there is no worker and none can be started.
  void Start();
  /// The workers end once no task is left, unless Start is called again.
  void Stop();

  /// Only between Start and Stop.
  void Post(Task task, Queue queue = Queue::kAwaited);
  /// Starts all the workers, and gives `task` to at most `most` of those that are idle.
  void PostToIdle(const Task& task, unsigned most);

 private:
  void Add(Task task, Queue queue);
  void TryToGrow(size_t wanted);
  void StartWorker();
  void Work(unsigned worker);
  void Spin(std::unique_lock<std::mutex>& lock);

  const char* const name_;
  const unsigned most_workers_;
  const Clock::duration spin_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::array<std::deque<Task>, 3> queues_;
  size_t turn_ = 0;
  std::atomic<size_t> queued_ = 0;  // a spinning worker reads it without the lock
  unsigned workers_ = 0;
  unsigned busy_ = 0;
  unsigned spinning_ = 0;
  bool stopping_ = false;
};

}  // namespace mtier::client
