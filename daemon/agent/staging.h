// What lanes queue for: staging buffers, and turns at the drives. A lane takes one buffer and then
// one turn, never the reverse, so that the smallest limits cannot deadlock.
#pragma once

#include <condition_variable>
#include <cstdlib>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

namespace mtier::daemon::agent {

/// Whether a lane has stopped wanting what it waits for.
using GivenUp = std::function<bool()>;

/// Lets so many threads through at once, in the order that they came.
class FairSemaphore {
 public:
  class Permit {
   public:
    /// Waits. Throws Broken once `given_up`.
    Permit(FairSemaphore& semaphore, const GivenUp& given_up);
    Permit(const Permit&) = delete;
    Permit& operator=(const Permit&) = delete;
    ~Permit();

   private:
    FairSemaphore& semaphore_;
  };

  explicit FairSemaphore(size_t permits) : free_(permits) {}

 private:
  void WakeNext();

  std::mutex mutex_;
  size_t free_;
  std::list<std::condition_variable> queue_;
};

/// Page-aligned buffers of one size, made when first needed. Thread-safe.
class StagingPool {
  using Memory = std::unique_ptr<std::byte, decltype(&std::free)>;

 public:
  class Buffer {
   public:
    /// Waits. Throws Broken once `given_up`, or if there is no memory.
    Buffer(StagingPool& staging, const GivenUp& given_up);
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;
    ~Buffer();

    std::byte* data() const { return memory_.get(); }

   private:
    StagingPool& staging_;
    FairSemaphore::Permit permit_;
    Memory memory_;
  };

  StagingPool(size_t buffers, size_t buffer_bytes) : semaphore_(buffers), bytes_(buffer_bytes) {}

 private:
  Memory Take();

  FairSemaphore semaphore_;
  const size_t bytes_;
  std::mutex mutex_;
  /// The last is the likeliest to be in cache.
  std::vector<Memory> idle_;
};

}  // namespace mtier::daemon::agent
