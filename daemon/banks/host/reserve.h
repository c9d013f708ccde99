// Fresh pages, faulted ahead of need, so that a lease costs a truncation instead of clearing them.
// Nothing a client has held ever comes back here.
//
// The reserve lives in the bank's unleased room: it shrinks as the bank fills.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

#include "common/clock.h"
#include "common/mutex.h"
#include "daemon/banks/host/page_allocator.h"

namespace mtier::daemon {

/// Thread-safe.
class Reserve {
 public:
  Reserve(PageAllocator& allocator, uint64_t target, uint64_t capacity)
      : allocator_(allocator), target_(target), capacity_(capacity) {}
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
  /// Frees everything, because the machine is short. It waits for pages that are being faulted or
  /// freed. False if there was nothing.
  bool Drop();

  uint64_t ready_bytes() const;

 private:
  uint64_t Wanted() const REQUIRES(mutex_);
  uint64_t Held() const REQUIRES(mutex_);
  Pages Extract(std::vector<Pages>::iterator piece) REQUIRES(mutex_);
  /// Follows each change: wakes the thread, and frees what no longer fits, with the lock released.
  void Rebalance() REQUIRES(mutex_);
  void FreeSmallest() REQUIRES(mutex_);
  /// For slow work on a piece that has been extracted. It must not throw.
  void Unlocked(const std::function<void()>& work) REQUIRES(mutex_);
  void Refill();
  /// Faults with the lock released. False if the machine is short.
  bool Grow(Pages& piece, uint64_t bytes) REQUIRES(mutex_);

  PageAllocator& allocator_;

  mutable Mutex mutex_;
  std::condition_variable_any changed_;
  uint64_t target_ GUARDED_BY(mutex_);
  uint64_t capacity_ GUARDED_BY(mutex_);
  std::vector<Pages> pieces_ GUARDED_BY(mutex_);  // smallest first
  uint64_t leased_ GUARDED_BY(mutex_) = 0;
  unsigned busy_ GUARDED_BY(mutex_) = 0;  // calls of Unlocked in progress
  Deadline resume_at_ GUARDED_BY(mutex_);
  bool stopping_ GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace mtier::daemon
