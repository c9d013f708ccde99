#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "client/arena/arena.h"

namespace mtier::client {

/// Gives up segments that were still in use when their last block was freed, and are not to be
/// cached. Its thread starts when first needed. Thread-safe.
class Tidier {
 public:
  explicit Tidier(Arena& arena) : arena_(arena) {}
  ~Tidier();

  /// Tidies the arena until nothing is left to wait for.
  void Wake();

 private:
  void Run();

  Arena& arena_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool wanted_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace mtier::client
