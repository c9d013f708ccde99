// How much host memory the daemon may still take. Faulting past a limit is not an error but a
// kill, so every step of faulting is checked here first.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "common/cgroups.h"
#include "common/mutex.h"

namespace mtier::daemon {

class MemoryBudget {
 public:
  struct Bound {
    uint64_t total = 0;
    uint64_t free = 0;  // counts page cache that the kernel can drop
    std::string what;   // "of this machine"
  };

  /// Holds bytes that are about to be faulted, which the kernel's figures do not show yet.
  class Claim {
   public:
    /// Throws Failure with kOutOfMemory, naming both sizes, if there is no room.
    Claim(MemoryBudget& budget, uint64_t bytes, std::optional<uint32_t> node);
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim();

   private:
    MemoryBudget& budget_;
    uint64_t bytes_;
  };

  /// One for all host banks, and disk banks on tmpfs: they draw on the same memory.
  static MemoryBudget& OfMachine();

  /// `root` holds proc/ and sys/.
  explicit MemoryBudget(std::filesystem::path root = "/");

  /// The smallest total among the machine, the NUMA node and each cgroup above the daemon.
  Bound Smallest(std::optional<uint32_t> node) const;

  /// Throws as Claim does.
  void Require(uint64_t bytes, std::optional<uint32_t> node);

 private:
  std::vector<Bound> Bounds(std::optional<uint32_t> node) const;
  void RequireLocked(uint64_t bytes, std::optional<uint32_t> node) const REQUIRES(mutex_);

  std::filesystem::path root_;
  std::vector<Cgroup> cgroups_;
  Mutex mutex_;
  uint64_t claimed_ GUARDED_BY(mutex_) = 0;
};

}  // namespace mtier::daemon
