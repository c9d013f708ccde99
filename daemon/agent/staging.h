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
class Turnstile {
 public:
  class Pass {
   public:
    /// Waits. Throws Broken once `given_up`.
    Pass(Turnstile& turnstile, const GivenUp& given_up);
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;
    ~Pass();

   private:
    Turnstile& turnstile_;
  };

  explicit Turnstile(size_t passes) : free_(passes) {}

 private:
  void WakeNext();

  std::mutex mutex_;
  size_t free_;
  std::list<std::condition_variable> queue_;
};

/// Page-aligned buffers of one size, made when first needed. Thread-safe.
class Staging {
  using Memory = std::unique_ptr<std::byte, decltype(&std::free)>;

 public:
  class Buffer {
   public:
    /// Waits. Throws Broken once `given_up`, or if there is no memory.
    Buffer(Staging& staging, const GivenUp& given_up);
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;
    ~Buffer();

    std::byte* data() const { return memory_.get(); }

   private:
    Staging& staging_;
    Turnstile::Pass pass_;
    Memory memory_;
  };

  Staging(size_t buffers, size_t buffer_bytes) : turnstile_(buffers), bytes_(buffer_bytes) {}

 private:
  Memory Take();

  Turnstile turnstile_;
  const size_t bytes_;
  std::mutex mutex_;
  /// The last is the likeliest to be in cache.
  std::vector<Memory> idle_;
};

}  // namespace mtier::daemon::agent
