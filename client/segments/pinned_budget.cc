#include "client/segments/pinned_budget.h"

#include <unistd.h>

#include "common/failure.h"
#include "common/mapping.h"

namespace mtier::client {

uint64_t PhysicalMemory() {
  return static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * MachinePageBytes();
}

// The kernel can neither move nor reclaim pinned pages, and needs some that it can.
uint64_t RecommendedWorkingSet() { return PhysicalMemory() / 10 * 9; }

bool PinnedBudget::Take(uint64_t bytes) {
  if (!TakeOwn(bytes)) return false;
  if (parent_ == nullptr || parent_->TakeOwn(bytes)) return true;
  used_ -= bytes;
  return false;
}

bool PinnedBudget::TakeOwn(uint64_t bytes) {
  uint64_t used = used_;
  while (used + bytes <= limit_) {
    if (used_.compare_exchange_weak(used, used + bytes)) return true;
  }
  return false;
}

void PinnedBudget::Give(uint64_t bytes) {
  used_ -= bytes;
  if (parent_ != nullptr) parent_->used_ -= bytes;
}

uint64_t PinnedBudget::SetLimit(uint64_t bytes) {
  if (bytes > RecommendedWorkingSet()) {
    Fail(Code::kInvalidArgument,
         "a wired limit of {} is above the recommended working set, {} of this machine's {}. "
         "Choose a lower one",
         FormatSize(bytes), FormatSize(RecommendedWorkingSet()), FormatSize(PhysicalMemory()));
  }
  return limit_.exchange(bytes);
}

}  // namespace mtier::client
