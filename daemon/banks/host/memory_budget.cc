#include "daemon/banks/host/memory_budget.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "common/failure.h"
#include "common/protocol.h"
#include "common/sizes.h"

namespace mtier::daemon {
namespace {

namespace fs = std::filesystem;

// Left for the daemon itself, its page tables, and the lag in the kernel's counters.
constexpr uint64_t kMargin = 48 * kMiB;

// "" for a file that is not there. Running out of descriptors must not read as having no limit.
std::string ReadText(const fs::path& path) {
  std::ifstream file(path);
  if (!file && (errno == EMFILE || errno == ENFILE)) FailErrno(errno, "check the free memory");
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

uint64_t NumberAfter(const std::string& text, std::string_view label) {
  const size_t at = text.find(label);
  if (at == std::string::npos) return 0;
  return std::strtoull(text.c_str() + at + label.size(), nullptr, 10);
}

uint64_t ReadLimit(const fs::path& path) {
  const std::string text = ReadText(path);
  if (text.empty() || text.starts_with("max")) return kMaxBytes;
  return std::min(kMaxBytes, NumberAfter(text, ""));
}

std::optional<MemoryBudget::Bound> CgroupBound(const fs::path& directory, bool unified) {
  // Past memory.high a process is not killed, but all but stopped.
  const uint64_t limit =
      unified ? std::min(ReadLimit(directory / "memory.max"), ReadLimit(directory / "memory.high"))
              : ReadLimit(directory / "memory.limit_in_bytes");
  if (limit == kMaxBytes) return std::nullopt;
  const uint64_t used =
      NumberAfter(ReadText(directory / (unified ? "memory.current" : "memory.usage_in_bytes")), "");
  const std::string stat = "\n" + ReadText(directory / "memory.stat");
  const std::string prefix = unified ? "\n" : "\ntotal_";
  const uint64_t cache =
      NumberAfter(stat, prefix + "inactive_file ") + NumberAfter(stat, prefix + "active_file ");
  return {{limit, limit + cache > used ? limit + cache - used : 0, "of the daemon's cgroup limit"}};
}

}  // namespace

MemoryBudget::MemoryBudget(fs::path root) : root_(std::move(root)) {
  std::istringstream lines(ReadText(root_ / "proc/self/cgroup"));
  for (std::string line; std::getline(lines, line);) {
    const bool unified = line.starts_with("0::");
    if (!unified && line.find(":memory:") == std::string::npos) continue;
    const fs::path mount = root_ / (unified ? "sys/fs/cgroup" : "sys/fs/cgroup/memory");
    // In a container only the upper parts of the path may exist.
    fs::path group = fs::path(line.substr(line.find(':', line.find(':') + 1) + 1)).relative_path();
    for (; !group.empty(); group = group.parent_path())
      cgroups_.push_back({mount / group, unified});
    cgroups_.push_back({mount, unified});
  }
}

std::vector<MemoryBudget::Bound> MemoryBudget::Bounds(std::optional<uint32_t> node) const {
  const std::string machine = ReadText(root_ / "proc/meminfo");
  if (machine.empty()) Fail(Code::kUnsupported, "cannot read /proc/meminfo. Mount /proc");
  std::vector<Bound> bounds = {{NumberAfter(machine, "MemTotal:") * kKiB,
                                NumberAfter(machine, "MemAvailable:") * kKiB, "of this machine"}};
  for (const Cgroup& cgroup : cgroups_) {
    if (auto bound = CgroupBound(cgroup.directory, cgroup.unified)) bounds.push_back(*bound);
  }
  if (!node) return bounds;
  const std::string info =
      ReadText(root_ / fmt::format("sys/devices/system/node/node{}/meminfo", *node));
  if (!info.empty()) {
    const uint64_t free = NumberAfter(info, "MemFree:") + NumberAfter(info, "Active(file):") +
                          NumberAfter(info, "Inactive(file):");
    bounds.push_back({NumberAfter(info, "MemTotal:") * kKiB, free * kKiB,
                      fmt::format("of NUMA node {}", *node)});
  }
  return bounds;
}

MemoryBudget::Bound MemoryBudget::Smallest(std::optional<uint32_t> node) const {
  const std::vector<Bound> bounds = Bounds(node);
  return *std::min_element(bounds.begin(), bounds.end(),
                           [](const Bound& a, const Bound& b) { return a.total < b.total; });
}

void MemoryBudget::Require(uint64_t bytes, std::optional<uint32_t> node) {
  const std::lock_guard lock(mutex_);
  RequireLocked(bytes, node);
}

void MemoryBudget::RequireLocked(uint64_t bytes, std::optional<uint32_t> node) const {
  for (const Bound& bound : Bounds(node)) {
    const uint64_t spare = bound.free - std::min(bound.free, claimed_ + kMargin);
    if (bytes > spare) {
      Fail(Code::kOutOfMemory, "{} more are needed, and only {} of the {} {} can be spared",
           FormatSize(bytes), FormatSize(spare), FormatSize(bound.total), bound.what);
    }
  }
}

MemoryBudget::Claim::Claim(MemoryBudget& budget, uint64_t bytes, std::optional<uint32_t> node)
    : budget_(budget), bytes_(bytes) {
  const std::lock_guard lock(budget_.mutex_);
  budget_.RequireLocked(bytes, node);
  budget_.claimed_ += bytes;
}

MemoryBudget::Claim::~Claim() {
  const std::lock_guard lock(budget_.mutex_);
  budget_.claimed_ -= bytes_;
}

}  // namespace mtier::daemon
