// Fresh pages, faulted ahead of need, so that a lease costs a truncation instead of clearing them.
// Nothing a client has held ever comes back here.
//
// The reserve lives in the bank's unleased room: it shrinks as the bank fills.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "common/clock.h"
#include "daemon/banks/host/pager.h"

namespace mtier::daemon {

/// Thread-safe.
class Reserve {
 public:
  Reserve(Pager& pager, uint64_t target, uint64_t capacity)
      : pager_(pager), target_(target), capacity_(capacity) {}
  ~Reserve();

  void Start();
  /// Frees what no longer fits, or goes on to fault more.
  void Resize(uint64_t target, uint64_t capacity);

  /// Counts `size` bytes as leased, and returns the pages best resized to that, perhaps none.
  Pages Take(uint64_t size);
  /// The same, for a segment that exists already.
  void Count(uint64_t size);
  /// `size` bytes that were counted are free again.
  void Uncount(uint64_t size);
  /// Frees everything, because the machine is short. False if there was nothing.
  bool Drop();

  uint64_t ready_bytes() const;

 private:
  uint64_t Wanted() const;
  uint64_t Held() const;
  std::vector<Pages> TakeExcess();
  void Refill();

  Pager& pager_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t target_;
  uint64_t capacity_;
  std::vector<Pages> pieces_;  // smallest first
  uint64_t leased_ = 0;
  Deadline resume_at_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace mtier::daemon
