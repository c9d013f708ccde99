// Destroys ended segments on a thread of its own, since freeing gigabytes takes seconds, and only
// once no process maps them, since until then their memory is not free.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "common/clock.h"
#include "daemon/banks/bank.h"
#include "daemon/ledger/ledger.h"

namespace mtier::daemon {

/// Thread-safe. The callbacks run on its thread, with none of its locks held.
class Reaper {
 public:
  /// `lingering` is called for a segment that stays in use, such as by a dead client's child.
  Reaper(std::function<void(SegmentId)> lingering, std::function<void(SegmentId)> freed);
  ~Reaper();

  void Add(SegmentId id, std::shared_ptr<Segment> segment);

 private:
  struct Ended {
    SegmentId id = 0;
    std::shared_ptr<Segment> segment;
    Deadline since;
  };

  void Run();

  std::function<void(SegmentId)> lingering_;
  std::function<void(SegmentId)> freed_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::multimap<Deadline, Ended> due_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace mtier::daemon
