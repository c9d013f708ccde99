// The workers for one drive or agent. Each moves one chunk at a time through a buffer of its own,
// so while some copy and checksum, others wait for the store.
#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "client/engines/stage.h"

namespace mtier::client {

/// Thread-safe. Destroy it only when its tasks have run.
class Crew {
 public:
  /// The queues take turns, so that neither a prefetch nor a caller who is waiting is held up by
  /// all the offloads before it.
  enum class Queue { kAwaited, kReads, kWrites };
  /// Throws nothing.
  using Task = std::function<void(Stage&)>;

  /// Starts one worker, or throws Failure. More start as they are needed.
  Crew(unsigned most_workers, uint64_t buffer_bytes, Engine& gpu);
  ~Crew();

  void Add(Queue queue, Task task);

 private:
  void Hire();
  void Work(Stage& stage);

  const unsigned most_workers_;
  const uint64_t buffer_bytes_;
  Engine& gpu_;

  std::mutex mutex_;
  std::condition_variable added_;
  std::array<std::deque<Task>, 3> queues_;
  size_t turn_ = 0;
  size_t queued_ = 0;
  size_t busy_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace mtier::client
