// Waits for CUDA streams on behalf of transfers that the host carries out, so that no worker has
// to. It polls, since the driver's waits cannot be interrupted and its callbacks can deadlock.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "client/segments/transfer.h"

namespace mtier::client {

/// Thread-safe. Destroy it only when nothing is waiting.
class Usher {
 public:
  Usher();
  ~Usher();

  /// Calls `admit` on its thread once all of `awaited` have ended. Those added for one stream are
  /// admitted in order, so only the first of each need be looked at.
  void Add(const Stream& origin, std::vector<TransferPtr> awaited, std::function<void()> admit);

 private:
  struct Guest {
    std::vector<TransferPtr> awaited;
    std::function<void()> admit;
  };
  using Lines = std::map<std::pair<int, void*>, std::deque<Guest>>;

  void Run();
  static bool Advance(Lines& lines);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::pair<Stream, Guest>> arrived_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace mtier::client
