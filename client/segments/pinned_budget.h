#pragma once

#include <atomic>
#include <cstdint>

namespace mtier::client {

/// The machine's memory, and the part of it that one process should page-lock at most.
uint64_t PhysicalMemory();
uint64_t RecommendedWorkingSet();

/// Counts page-locked bytes against a limit, and against its parent's. Thread-safe.
class PinnedBudget {
 public:
  explicit PinnedBudget(PinnedBudget* parent = nullptr) : parent_(parent) {}

  /// False, and nothing is counted, if either limit would be passed.
  bool Take(uint64_t bytes);
  void Give(uint64_t bytes);

  uint64_t used() const { return used_; }
  uint64_t limit() const { return limit_; }
  /// Returns the limit before. Throws Failure above the recommended working set.
  uint64_t SetLimit(uint64_t bytes);

 private:
  bool TakeOwn(uint64_t bytes);

  PinnedBudget* const parent_;
  std::atomic<uint64_t> used_ = 0;
  std::atomic<uint64_t> limit_ = RecommendedWorkingSet();
};

}  // namespace mtier::client
