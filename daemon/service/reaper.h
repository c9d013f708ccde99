// Destroys ended segments on a thread of its own, since freeing gigabytes takes seconds, and only
// once no process maps them, since until then their memory is not free.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <thread>

#include "daemon/banks/bank.h"
#include "daemon/call/monitor.h"
#include "daemon/ledger/ledger.h"

namespace mtier::daemon {

/// Thread-safe.
class SegmentReaper {
 public:
  /// Called, with none of this object's locks held, for a segment that has been freed, or that
  /// stays in use, such as by a dead client's child.
  using Outcome = std::function<void(SegmentId, bool freed)>;

  explicit SegmentReaper(Outcome outcome) : outcome_(std::move(outcome)) {}
  ~SegmentReaper();

  /// Starts the thread that calls ReapDue.
  void Start();
  void Add(SegmentId id, std::shared_ptr<Segment> segment);
  void ReapDue() EXCLUDES(mutex_);

 private:
  struct Ended {
    SegmentId id = 0;
    std::shared_ptr<Segment> segment;
    Deadline since;
  };

  Deadline NextDue() const REQUIRES(mutex_) {
    return due_.empty() ? Deadline::max() : due_.begin()->first;
  }

  const Outcome outcome_;
  Monitor mutex_;
  std::multimap<Deadline, Ended> due_ GUARDED_BY(mutex_);
  bool stopping_ GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace mtier::daemon
