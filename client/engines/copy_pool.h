// memcpy, or a cast, on several threads. One core cannot fill the memory bus, but waking another
// costs more than a small copy takes, so the caller always starts at once and helpers take what is
// left.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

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
  explicit CopyPool(unsigned threads) : threads_(threads) {}
  ~CopyPool();

  void Run(std::span<const Copy> copies, Direction direction, const Cast& cast = {});

 private:
  class Job;

  void StartHelpers();
  void Help(unsigned lane);
  bool AwaitJob(uint64_t seen);

  unsigned threads_;
  std::mutex turn_;  // held by the caller whose job the helpers serve
  std::vector<std::thread> helpers_;

  std::atomic<Job*> job_ = nullptr;
  std::atomic<uint64_t> jobs_posted_ = 0;
  std::atomic<unsigned> helping_ = 0;  // helpers that may be looking at job_

  std::mutex mutex_;
  std::condition_variable posted_;
  bool stopping_ = false;
};

}  // namespace mtier::client
