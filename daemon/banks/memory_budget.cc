#include "daemon/banks/memory_budget.h"

#include <algorithm>

#include "common/failure.h"
#include "common/mapping.h"
#include "common/sizes.h"

namespace mtier::daemon {
namespace {

namespace fs = std::filesystem;

// Left for the daemon itself, its page tables, and the lag in the kernel's counters.
constexpr uint64_t kMargin = 48 * kMiB;
// Other daemons may be under the same limit, and cannot see this one's claims. So it claims only
// this part of what is spare at a time, or one huge page, which the margin covers many times over.
constexpr uint64_t kClaimedPart = 32;
constexpr uint64_t kMostGrowth = kGiB;

// Programs under the same bound go on growing, with their staging buffers and the holes in their
// heaps. A lease that took that room would have them killed, where it could have overflowed.
uint64_t LessGrowth(uint64_t free, uint64_t anonymous) {
  return free - std::min({free, anonymous / 2, kMostGrowth});
}

uint64_t Figure(const std::string& text, std::string_view label = "") {
  return NumberAfter(text, label).value_or(0);
}

MemoryBudget::Bound BoundOf(const Cgroup& cgroup, uint64_t limit) {
  const char* usage = cgroup.unified ? "memory.current" : "memory.usage_in_bytes";
  const uint64_t used = Figure(ReadText(cgroup.directory / usage));
  const std::string stat = "\n" + ReadText(cgroup.directory / "memory.stat");
  const std::string prefix = cgroup.unified ? "\n" : "\ntotal_";
  const uint64_t cache =
      Figure(stat, prefix + "inactive_file ") + Figure(stat, prefix + "active_file ");
  const uint64_t anonymous = Figure(stat, cgroup.unified ? "\nanon " : "\ntotal_rss ");
  const uint64_t free = limit + cache > used ? limit + cache - used : 0;
  return {limit, LessGrowth(free, anonymous), "of the daemon's cgroup limit"};
}

}  // namespace

MemoryBudget& MemoryBudget::OfMachine() {
  static MemoryBudget budget;
  return budget;
}

MemoryBudget::MemoryBudget(fs::path root)
    : root_(std::move(root)), cgroups_(CgroupsOf("self", root_)) {}

std::vector<MemoryBudget::Bound> MemoryBudget::Bounds(std::optional<uint32_t> node) const {
  const std::string machine = ReadText(root_ / "proc/meminfo");
  if (machine.empty()) Fail(Code::kUnsupported, "cannot read /proc/meminfo. Mount /proc");
  const auto bytes = [&](std::string_view label) { return Figure(machine, label) * kKiB; };
  std::vector<Bound> bounds = {{bytes("MemTotal:"),
                                LessGrowth(bytes("MemAvailable:"), bytes("AnonPages:")),
                                "of this machine"}};
  for (const Cgroup& cgroup : cgroups_) {
    if (const auto limit = cgroup.Limit()) bounds.push_back(BoundOf(cgroup, *limit));
  }
  if (!node) return bounds;
  const std::string info =
      ReadText(root_ / fmt::format("sys/devices/system/node/node{}/meminfo", *node));
  if (!info.empty()) {
    const uint64_t free =
        Figure(info, "MemFree:") + Figure(info, "Active(file):") + Figure(info, "Inactive(file):");
    bounds.push_back(
        {Figure(info, "MemTotal:") * kKiB, free * kKiB, fmt::format("of NUMA node {}", *node)});
  }
  return bounds;
}

MemoryBudget::Bound MemoryBudget::Smallest(std::optional<uint32_t> node) const {
  return std::ranges::min(Bounds(node), {}, &Bound::total);
}

void MemoryBudget::Require(uint64_t bytes, std::optional<uint32_t> node) {
  const MutexLock lock(mutex_);
  RequireLocked(bytes, node);
}

uint64_t MemoryBudget::RequireLocked(uint64_t bytes, std::optional<uint32_t> node) const {
  const Bound bound = std::ranges::min(Bounds(node), {}, &Bound::free);
  const uint64_t spare = bound.free - std::min(bound.free, claimed_ + kMargin);
  if (bytes > spare) {
    Fail(Code::kOutOfMemory, "{} more are needed, and only {} of the {} {} can be spared",
         FormatSize(bytes), FormatSize(spare), FormatSize(bound.total), bound.what);
  }
  return spare;
}

void MemoryBudget::Fault(uint64_t bytes, std::optional<uint32_t> node,
                         const std::function<void(uint64_t, uint64_t)>& fault) {
  for (uint64_t offset = 0, part = 0; offset < bytes; offset += part) {
    part = Claim(bytes - offset, node);
    try {
      fault(offset, part);
    } catch (...) {
      Unclaim(part);
      throw;
    }
    Unclaim(part);
  }
}

uint64_t MemoryBudget::Claim(uint64_t wanted, std::optional<uint32_t> node) {
  const MutexLock lock(mutex_);
  while (true) {
    const uint64_t spare = RequireLocked(wanted, node);
    const uint64_t most = std::max(RoundDown(spare / kClaimedPart, kHugePageBytes), kHugePageBytes);
    if (claimed_ < most) {
      const uint64_t part = std::min(wanted, RoundUp(most - claimed_, kHugePageBytes));
      claimed_ += part;
      return part;
    }
    unclaimed_.wait(mutex_);
  }
}

void MemoryBudget::Unclaim(uint64_t bytes) {
  const MutexLock lock(mutex_);
  claimed_ -= bytes;
  unclaimed_.notify_all();
}

}  // namespace mtier::daemon
