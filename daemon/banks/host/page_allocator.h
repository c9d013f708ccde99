// Backs memfds with real pages: on the right NUMA node, huge where they can be had, and never past
// what the machine can spare.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/fd.h"
#include "daemon/banks/memory_budget.h"

namespace mtier::daemon {

/// A memfd whose every page is present.
struct Pages {
  Fd memfd;
  uint64_t size = 0;
};

/// Thread-safe.
class PageAllocator {
 public:
  enum class HugePages { kAuto, kOn, kOff };

  /// Why this machine gives shared memory no huge pages, or "".
  static std::string HugePageProblem();
  /// Why memory cannot be placed on `node`, or "".
  static std::string NodeProblem(uint32_t node);

  PageAllocator(MemoryBudget& budget, std::optional<uint32_t> node, HugePages huge_pages);

  /// Makes `pages`, which may be empty, `size` bytes long, faulting on up to `threads` threads.
  /// After a Failure they are fit only to be dropped.
  void Resize(Pages& pages, uint64_t size, unsigned threads);

  std::string Detail() const;
  std::vector<std::string> Fallbacks() const;

 private:
  void Fault(int memfd, uint64_t from, uint64_t to, unsigned threads);
  void FaultStep(std::byte* start, uint64_t length);

  MemoryBudget& budget_;
  std::optional<uint32_t> node_;
  HugePages huge_pages_;
  std::string huge_page_problem_;
  std::string mbind_problem_;
  std::atomic<uint64_t> huge_page_misses_ = 0;
};

}  // namespace mtier::daemon
