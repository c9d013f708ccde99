#include "client/engines/crew.h"

#include "common/threads.h"

namespace mtier::client {

Crew::Crew(unsigned most_workers, uint64_t buffer_bytes, Engine& gpu)
    : most_workers_(most_workers), buffer_bytes_(buffer_bytes), gpu_(gpu) {
  workers_.reserve(most_workers);
  Hire();
}

Crew::~Crew() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  added_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Crew::Hire() {
  const auto stage = std::make_shared<Stage>(buffer_bytes_, gpu_);
  workers_.push_back(StartThread("mtier-stage", [this, stage] { Work(*stage); }));
}

void Crew::Add(Queue queue, Task task) {
  // Held to the end, since the crew may go as soon as the task has run.
  const std::lock_guard lock(mutex_);
  queues_.at(static_cast<size_t>(queue)).push_back(std::move(task));
  ++queued_;
  added_.notify_one();
  try {
    if (queued_ + busy_ > workers_.size() && workers_.size() < most_workers_) Hire();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Those that there are will get to it.
  }
}

void Crew::Work(Stage& stage) {
  std::unique_lock lock(mutex_);
  while (true) {
    added_.wait(lock, [this] { return stopping_ || queued_ > 0; });
    if (queued_ == 0) return;
    do {
      turn_ = (turn_ + 1) % queues_.size();
    } while (queues_.at(turn_).empty());
    Task task = std::move(queues_.at(turn_).front());
    queues_.at(turn_).pop_front();
    --queued_;
    ++busy_;
    lock.unlock();
    std::exchange(task, nullptr)(stage);
    lock.lock();
    --busy_;
  }
}

}  // namespace mtier::client
