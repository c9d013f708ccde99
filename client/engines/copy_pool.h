// memcpy, or a cast, on several threads. One core cannot fill the memory bus, but waking another
// costs more than a small copy takes, so the caller always starts at once and helpers take what is
// left.
#pragma once

#include <span>

#include "client/base/worker_pool.h"
#include "client/engines/cast.h"

namespace mtier::client {

/// Thread-safe. Its threads start with the first large copy.
class CopyPool {
 public:
  struct Copy {
    std::byte* stored;
    std::byte* own;
    uint64_t length;  // of `stored`
  };

  /// Under this many bytes in all, the caller copies alone.
  static constexpr uint64_t kLeastShared = uint64_t{256} << 10;

  /// MTIER_COPY_THREADS, else the CPUs that the process may use, up to a number that fills the bus.
  static unsigned DefaultThreads();

  /// `threads` counts the caller.
  explicit CopyPool(unsigned threads);

  void Run(std::span<const Copy> copies, Direction direction, const Cast& cast = {});

  /// Also for copies that the caller does not wait for.
  WorkerPool& workers() { return workers_; }

 private:
  const unsigned threads_;
  WorkerPool workers_;
};

}  // namespace mtier::client
