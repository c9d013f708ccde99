#include "common/wire/rdma.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <filesystem>

#include "common/sizes.h"

namespace mtier::wire {
namespace {

// Half is for UCX's queues and buffers. It logs an error for each that it cannot register.
constexpr uint64_t kLeastLockLimit = 256 * kMiB;

uint64_t LockLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return limit.rlim_cur;
}

}  // namespace

std::vector<std::string> RdmaPorts() {
  std::vector<std::string> ports;
  std::error_code none;
  for (const auto& device : std::filesystem::directory_iterator("/sys/class/infiniband", none)) {
    for (const auto& port : std::filesystem::directory_iterator(device.path() / "ports", none)) {
      ports.push_back(device.path().filename().string() + ":" + port.path().filename().string());
    }
  }
  return ports;
}

bool MayLock(uint64_t bytes) {
  if (bytes <= LockLimit()) return true;
  // A capability may lift the limit. Such a mapping takes no memory.
  void* trial = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
  return trial != MAP_FAILED && munmap(trial, bytes) == 0;
}

std::string LockLimitProblem() {
  if (MayLock(kLeastLockLimit)) return "";
  return fmt::format(
      "RDMA needs at least {} of locked memory, and the limit is {}. Run ulimit -l unlimited first "
      "(in Docker, --ulimit memlock=-1; in a unit, LimitMEMLOCK=infinity)",
      FormatSize(kLeastLockLimit), FormatSize(LockLimit()));
}

}  // namespace mtier::wire
