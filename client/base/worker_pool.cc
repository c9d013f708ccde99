#include "client/base/worker_pool.h"

#include <utility>

#include "common/threads.h"

namespace mtier::client {

WorkerPool::~WorkerPool() {
  Stop();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return workers_ == 0; });
}

void WorkerPool::Start() {
  const std::lock_guard lock(mutex_);
  stopping_ = false;
  if (workers_ == 0) StartWorker();
}

void WorkerPool::Stop() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
}

void WorkerPool::Post(Task task, Queue queue) {
  // Held to the end, since the pool may be destroyed as soon as the task has run.
  const std::lock_guard lock(mutex_);
  Add(std::move(task), queue);
  TryToGrow(queued_ + busy_);
}

void WorkerPool::PostToIdle(const Task& task, unsigned most) {
  const std::lock_guard lock(mutex_);
  TryToGrow(most_workers_);
  for (; most > 0 && queued_ + busy_ < workers_; --most) Add(task, Queue::kAwaited);
}

void WorkerPool::Add(Task task, Queue queue) {
  queues_.at(static_cast<size_t>(queue)).push_back(std::move(task));
  if (++queued_ > spinning_) changed_.notify_one();
}

void WorkerPool::TryToGrow(size_t wanted) {
  try {
    while (workers_ < wanted && workers_ < most_workers_) StartWorker();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): fewer workers are only slower
  }
}

void WorkerPool::StartWorker() {
  StartThread(name_, [this, worker = workers_] { Work(worker); }).detach();
  ++workers_;
}

void WorkerPool::Work(unsigned worker) {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || queued_ > 0; });
    if (queued_ == 0) break;
    do {
      turn_ = (turn_ + 1) % queues_.size();
    } while (queues_.at(turn_).empty());
    Task task = std::move(queues_.at(turn_).front());
    queues_.at(turn_).pop_front();
    --queued_;
    ++busy_;
    lock.unlock();
    std::exchange(task, nullptr)(worker);
    lock.lock();
    --busy_;
    if (queued_ == 0 && spin_ > Clock::duration::zero()) Spin(lock);
  }
  --workers_;
  changed_.notify_all();
}

void WorkerPool::Spin(std::unique_lock<std::mutex>& lock) {
  ++spinning_;
  lock.unlock();
  const Deadline until = Clock::now() + spin_;
  while ((queued_ == 0 || !lock.try_lock()) && Clock::now() < until) std::this_thread::yield();
  if (!lock) lock.lock();
  --spinning_;
}

}  // namespace mtier::client
