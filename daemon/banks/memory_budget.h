// How much host memory the daemon may still take. Faulting past a limit is not an error but a
// kill, so every step of faulting is checked here first.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <filesystem>
#include <functional>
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
    uint64_t free = 0;  // with page cache, and less the room for programs to grow
    std::string what;   // "of this machine"
  };

  /// One for all host banks, and disk banks on tmpfs: they draw on the same memory.
  static MemoryBudget& OfMachine();

  /// `root` holds proc/ and sys/.
  explicit MemoryBudget(std::filesystem::path root = "/");

  /// The smallest total among the machine, the NUMA node and each cgroup above the daemon.
  Bound Smallest(std::optional<uint32_t> node) const;

  /// Throws Failure with kOutOfMemory, naming both sizes, if there is no room.
  void Require(uint64_t bytes, std::optional<uint32_t> node);

  /// Calls `fault(offset, length)` for each part of `bytes` in turn, once there is room for that
  /// part. The offsets are whole huge pages. Throws as Require does.
  void Fault(uint64_t bytes, std::optional<uint32_t> node,
             const std::function<void(uint64_t, uint64_t)>& fault);

 private:
  std::vector<Bound> Bounds(std::optional<uint32_t> node) const;
  /// Returns how much can be spared.
  uint64_t RequireLocked(uint64_t bytes, std::optional<uint32_t> node) const REQUIRES(mutex_);
  uint64_t Claim(uint64_t wanted, std::optional<uint32_t> node);
  void Unclaim(uint64_t bytes);

  std::filesystem::path root_;
  std::vector<Cgroup> cgroups_;
  Mutex mutex_;
  std::condition_variable_any unclaimed_;
  /// What is being faulted, which the kernel's figures do not show yet.
  uint64_t claimed_ GUARDED_BY(mutex_) = 0;
};

}  // namespace mtier::daemon
