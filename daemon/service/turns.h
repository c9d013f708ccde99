#pragma once

#include <condition_variable>
#include <mutex>
#include <set>

#include "common/failure.h"
#include "daemon/banks/dpu/wait.h"

namespace mtier::daemon {

/// Lets one call at a time work on each key, however long that takes. Thread-safe.
template <typename Key>
class Turns {
 public:
  class Turn {
   public:
    /// Throws Failure if the wait ends first.
    Turn(Turns& turns, Key key, const Wait& wait) : turns_(turns), key_(std::move(key)) {
      const auto take = [&] { return turns.taken_.insert(key_).second; };
      std::unique_lock lock(turns.mutex_);
      while (!turns.freed_.wait_for(lock, kWaitSlice, take)) {
        lock.unlock();
        if (wait.cancelled() || Clock::now() >= wait.deadline) {
          Fail(Code::kUnavailable, "an earlier call with this id or name has not ended. Try again");
        }
        lock.lock();
      }
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      const std::lock_guard lock(turns_.mutex_);
      turns_.taken_.erase(key_);
      turns_.freed_.notify_all();
    }

   private:
    Turns& turns_;
    Key key_;
  };

 private:
  std::mutex mutex_;
  std::condition_variable freed_;
  std::set<Key> taken_;
};

}  // namespace mtier::daemon
