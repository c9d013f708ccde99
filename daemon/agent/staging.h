// What data connections queue for: staging buffers, and turns at the drives. Each takes a buffer
// and then a turn, never the reverse, so that the smallest limits cannot deadlock.
#pragma once

#include <condition_variable>
#include <cstdlib>
#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "common/mutex.h"
#include "common/wire/long_lived_memory.h"

namespace mtier::daemon::agent {

/// Whether a connection has stopped wanting what it waits for.
using Cancelled = std::function<bool()>;

/// Hands out its permits in the order that they were asked for.
class FairSemaphore {
  struct Release {
    void operator()(FairSemaphore* semaphore) const;
  };

 public:
  using Permit = std::unique_ptr<FairSemaphore, Release>;

  explicit FairSemaphore(size_t permits) : free_(permits) {}

  /// Waits. Throws Broken once `cancelled`.
  Permit Acquire(const Cancelled& cancelled);

 private:
  void WakeNext() REQUIRES(mutex_);

  Mutex mutex_;
  size_t free_ GUARDED_BY(mutex_);
  std::list<std::condition_variable_any> queue_ GUARDED_BY(mutex_);
};

/// Page-aligned buffers of one size, made when first needed. Thread-safe.
class StagingPool {
  struct Memory {
    std::unique_ptr<std::byte, decltype(&std::free)> bytes;
    std::unique_ptr<wire::LongLivedMemory> long_lived;
  };

 public:
  class Buffer {
   public:
    /// Waits. Throws Broken once `cancelled`, or if there is no memory.
    Buffer(StagingPool& pool, const Cancelled& cancelled)
        : pool_(pool), permit_(pool.semaphore_.Acquire(cancelled)), memory_(pool.Take()) {}
    ~Buffer();

    std::byte* data() const { return memory_.bytes.get(); }

   private:
    StagingPool& pool_;
    FairSemaphore::Permit permit_;
    Memory memory_;
  };

  StagingPool(size_t buffers, size_t buffer_bytes) : semaphore_(buffers), bytes_(buffer_bytes) {}

 private:
  Memory Take();

  FairSemaphore semaphore_;
  const size_t bytes_;
  Mutex mutex_;
  std::vector<Memory> idle_ GUARDED_BY(mutex_);  // the last is the likeliest to be in cache
};

}  // namespace mtier::daemon::agent
