#include "client/base/background.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "client/base/fork.h"
#include "client/base/worker_pool.h"
#include "common/failure.h"
#include "common/threads.h"

namespace mtier::client {

class Poller {
 public:
  /// This process's. It is never destroyed, and a forked child abandons its parent's.
  static Poller& Get() {
    static std::atomic<Poller*> current = nullptr;
    Poller* known = current;
    if (known != nullptr && known->born_ == ForkCount()) return *known;
    auto fresh = std::make_unique<Poller>();
    return current.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
  }

  void Schedule(BackgroundTask& task, Deadline when, int descriptor) {
    const std::lock_guard lock(mutex_);
    if (task.stopped_) return;
    Start();
    tasks_.insert(&task);
    task.due_ = std::min(task.due_, when);
    if (descriptor >= 0) task.descriptor_ = descriptor;
    if (task.state_ == State::kIdle) Wake();
  }

  void Stop(BackgroundTask& task) {
    std::unique_lock lock(mutex_);
    task.stopped_ = true;
    run_ended_.wait(lock, [&] { return task.state_ != State::kRunning; });
    if (tasks_.erase(&task) > 0) Wake();
  }

  void Post(std::function<void()> body) {
    const std::lock_guard lock(mutex_);
    Start();
    work_.Post([body = std::move(body)](unsigned) { body(); });
  }

  void Watch(const EventOrder& order, Urgency urgency, std::function<bool()> poll) {
    const std::lock_guard lock(mutex_);
    Start();
    Events& events = urgency == Urgency::kWorkWaits ? awaited_ : watched_;
    if (events.polls.empty()) {
      events.Pause(events.shortest_pause);
      Wake();
    }
    events.polls.emplace(order, std::move(poll));
  }

 private:
  using State = BackgroundTask::State;
  using Lock = std::unique_lock<std::mutex>;

  // Events are polled: the driver's waits cannot be interrupted, and its callbacks can deadlock.
  struct Events {
    void Pause(std::chrono::microseconds wanted) {
      pause = std::min(wanted, longest_pause);
      next_round = Clock::now() + pause;
    }
    Deadline due() const { return polls.empty() ? Deadline::max() : next_round; }

    const std::chrono::microseconds shortest_pause;
    const std::chrono::microseconds longest_pause;
    std::multimap<EventOrder, std::function<bool()>> polls;
    std::chrono::microseconds pause{};
    Deadline next_round;
    uint64_t rounds = 0;
  };

  // Threads that record on one stream at once may number their events out of order, and one handle
  // may stand for several streams. So once in this many rounds, every event is polled.
  static constexpr uint64_t kRoundsPerSweep = 256;

  void Start() {
    if (wake_) return;
    PrivateFd wake([] {
      Fd opened(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
      if (!opened) FailErrno(errno, "start mtier's threads");
      return opened;
    });
    work_.Start();
    StartThread("mtier-poller", [this] { Run(); }).detach();
    wake_ = std::move(wake);
  }

  void Wake() const { eventfd_write(wake_.get(), 1); }

  void Run() {
    Lock lock(mutex_);
    while (!tasks_.empty() || !awaited_.polls.empty() || !watched_.polls.empty()) {
      const std::set<int> readable = Sleep(lock, std::min(awaited_.due(), watched_.due()));
      for (BackgroundTask* task : tasks_) {
        const bool ready = task->due_ <= Clock::now() || readable.contains(task->descriptor_);
        if (!ready || task->state_ != State::kIdle) continue;
        task->state_ = State::kQueued;
        work_.Post([this, task](unsigned) { RunTask(task); });
      }
      for (Events* events : {&awaited_, &watched_}) {
        if (events->due() > Clock::now()) continue;
        events->Pause(PollEvents(lock, *events) ? events->shortest_pause : 2 * events->pause);
      }
    }
    wake_ = {};
    work_.Stop();
  }

  // Until `until`, or until some task is ready. Returns the descriptors that are readable.
  std::set<int> Sleep(Lock& lock, Deadline until) {
    std::vector<pollfd> watched = {{wake_.get(), POLLIN, 0}};
    for (const BackgroundTask* task : tasks_) {
      if (task->state_ != State::kIdle) continue;
      until = std::min(until, task->due_);
      watched.push_back({task->descriptor_, POLLIN, 0});
    }
    lock.unlock();
    const auto left = std::max<int64_t>(std::chrono::nanoseconds(until - Clock::now()).count(), 0);
    const timespec timeout = {left / std::nano::den, left % std::nano::den};
    ppoll(watched.data(), watched.size(), until == Deadline::max() ? nullptr : &timeout, nullptr);
    std::set<int> readable;
    for (const pollfd& one : watched) {
      if (one.revents != 0) readable.insert(one.fd);
    }
    eventfd_t ignored = 0;
    if (watched.front().revents != 0) eventfd_read(watched.front().fd, &ignored);
    lock.lock();
    return readable;
  }

  // Returns whether any has ended. Only this thread removes one, so iterators outlast the lock.
  static bool PollEvents(Lock& lock, Events& events) {
    auto& polls = events.polls;
    const bool sweep = ++events.rounds % kRoundsPerSweep == 0;
    bool any = false;
    for (auto event = polls.begin(); event != polls.end();) {
      lock.unlock();
      const bool ended = event->second();
      if (ended) event->second = nullptr;
      lock.lock();
      any |= ended;
      if (ended) {
        event = polls.erase(event);
      } else {
        event = sweep ? std::next(event) : polls.upper_bound({event->first.first, UINT64_MAX});
      }
    }
    return any;
  }

  // The task may have been destroyed since it was queued.
  void RunTask(BackgroundTask* task) {
    Lock lock(mutex_);
    if (!tasks_.contains(task) || task->state_ != State::kQueued || task->stopped_) return;
    task->state_ = State::kRunning;
    do {
      task->due_ = Deadline::max();
      task->descriptor_ = -1;
      lock.unlock();
      task->body_();
      lock.lock();
    } while (task->due_ <= Clock::now() && !task->stopped_);
    task->state_ = State::kIdle;
    run_ended_.notify_all();
    Wake();
  }

  const uint64_t born_ = ForkCount();
  std::mutex mutex_;
  std::condition_variable run_ended_;
  std::set<BackgroundTask*> tasks_;
  Events awaited_{std::chrono::microseconds(20), std::chrono::microseconds(500)};
  Events watched_{std::chrono::milliseconds(2), std::chrono::milliseconds(2)};
  PrivateFd wake_;  // open while the threads run
  WorkerPool work_{"mtier-work", UINT_MAX};
};

void BackgroundTask::Schedule(Deadline when, int descriptor) {
  Poller::Get().Schedule(*this, when, descriptor);
}

void BackgroundTask::Stop() { Poller::Get().Stop(*this); }

void RunInBackground(std::function<void()> body) { Poller::Get().Post(std::move(body)); }

void PollUntilTrue(const EventOrder& order, Urgency urgency, std::function<bool()> poll) {
  Poller::Get().Watch(order, urgency, std::move(poll));
}

}  // namespace mtier::client
