// Locks on which a call can wait without outlasting its caller.
#pragma once

#include <condition_variable>
#include <functional>
#include <set>
#include <vector>

#include "common/mutex.h"
#include "daemon/call/call_context.h"

namespace mtier::daemon {

/// A mutex whose holder can wait for a condition. Notify tests the conditions itself and wakes only
/// the threads that can go on, so that hundreds of waiters cost no context switches.
class Monitor : public Mutex {
 public:
  /// Runs under the lock, on any thread. Does not throw.
  using Condition = std::function<bool()>;

  /// False if the deadline came first.
  bool Await(Deadline deadline, const Condition& ready) REQUIRES(this) {
    if (ready()) return true;
    Waiter waiter{ready};
    waiters_.push_back(&waiter);
    const bool is_ready = waiter.wake.wait_until(*this, deadline, ready);
    std::erase(waiters_, &waiter);
    return is_ready;
  }

  /// Also throws Failure once the call is cancelled, and sees a condition that only time changes.
  bool Await(const CallContext& call, Deadline deadline, const Condition& ready) REQUIRES(this) {
    while (!Await(std::min(deadline, Clock::now() + kWaitSlice), ready)) {
      if (Clock::now() >= deadline) return false;
      const MutexUnlock unlock(*this);
      call.ThrowIfCancelled();
    }
    return true;
  }

  void Notify() REQUIRES(this) {
    for (Waiter* waiter : waiters_) {
      if (waiter->ready()) waiter->wake.notify_one();
    }
  }

 private:
  struct Waiter {
    const Condition& ready;
    std::condition_variable_any wake;
  };

  std::vector<Waiter*> waiters_ GUARDED_BY(this);
};

/// Lets one call at a time work on each key, so that a retry waits for the call that it repeats.
template <typename Key>
class KeyedMutex {
 public:
  class Lock {
   public:
    /// Throws Failure if the call ends first, or too many keys are locked.
    Lock(KeyedMutex& keys, Key key, const CallContext& call)
        : Lock(keys, std::move(key), call, call.deadline()) {}
    /// Waits for as long as it takes.
    Lock(KeyedMutex& keys, Key key) : Lock(keys, std::move(key), {}, Deadline::max()) {}
    Lock(KeyedMutex& keys, Key key, const CallContext& call, Deadline deadline)
        : keys_(keys), key_(std::move(key)) {
      const MutexLock lock(keys.mutex_);
      const auto is_free = [&]() REQUIRES(keys.mutex_) { return !keys.locked_.contains(key_); };
      if (!keys.mutex_.Await(call, deadline, is_free)) {
        Fail(Code::kUnavailable, "an earlier call with this id or name has not ended. Try again");
      }
      if (keys.locked_.size() >= keys.limit_) {
        Fail(Code::kUnavailable, "the daemon is busy with {} leases. Try again", keys.limit_);
      }
      keys.locked_.insert(key_);
    }
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock() {
      const MutexLock lock(keys_.mutex_);
      keys_.locked_.erase(key_);
      keys_.mutex_.Notify();
    }

   private:
    KeyedMutex& keys_;
    const Key key_;
  };

  explicit KeyedMutex(size_t limit = SIZE_MAX) : limit_(limit) {}

  bool IsLocked(const Key& key) const {
    const MutexLock lock(mutex_);
    return locked_.contains(key);
  }

 private:
  const size_t limit_;
  mutable Monitor mutex_;
  std::set<Key> locked_ GUARDED_BY(mutex_);
};

}  // namespace mtier::daemon
