// Huge pages, and the limits on the daemon and on this process, which jobs started here inherit.
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "client/ctl/doctor/checks.h"
#include "common/failure.h"
#include "common/fd.h"
#include "common/mapping.h"
#include "common/sizes.h"

namespace mtier::ctl {
namespace {

// A job takes a descriptor for each segment, and the daemon three more for each client.
constexpr uint64_t kEnoughJobFiles = 1024;
constexpr uint64_t kEnoughDaemonFiles = 4096;

constexpr const char* kShmemSetting = "/sys/kernel/mm/transparent_hugepage/shmem_enabled";

// Asks for one as the daemon does. Returns 0 or an errno value.
int TryHugePage() {
  const Fd memfd(memfd_create("mtierctl", MFD_CLOEXEC));
  if (!memfd || ftruncate(memfd.get(), kHugePageBytes) != 0) return errno;
  const Mapping page(memfd.get(), kHugePageBytes);
  *static_cast<volatile std::byte*>(page.data()) = std::byte{0};
  return madvise(page.data(), page.size(), kCollapse) == 0 ? 0 : errno;
}

Finding CheckHugePages() {
  if (Contains(ReadText(kShmemSetting), "[deny]")) {
    return {Level::kWarning,
            "huge pages",
            "shmem_enabled is deny, so host banks use small pages, which are slower to map",
            "Any other setting will do. Then restart mtierd.",
            {fmt::format("echo never | sudo tee {}", kShmemSetting)}};
  }
  const int error = TryHugePage();
  if (error == 0) return {Level::kOk, "huge pages", "host banks can have them"};
  if (error == ENOMEM || error == EAGAIN || error == EBUSY) {
    return {Level::kNote,
            "huge pages",
            "the kernel has them, but none free just now",
            "If that lasts, compact the memory:",
            {"echo 1 | sudo tee /proc/sys/vm/compact_memory"}};
  }
  return {Level::kWarning, "huge pages",
          fmt::format("MADV_COLLAPSE is refused ({}), so host banks use small pages, which are "
                      "slower to map",
                      ErrnoText(error)),
          "Run Linux 6.1 or later, built with CONFIG_TRANSPARENT_HUGEPAGE."};
}

uint64_t OwnLimit(int resource) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return limit.rlim_cur;
}

void CheckFiles(const DaemonState& daemon, Findings& findings) {
  const uint64_t own = OwnLimit(RLIMIT_NOFILE);
  Finding& here = findings.emplace_back(
      Finding{Level::kOk, "open files", fmt::format("{} for jobs started here", own)});
  if (own < kEnoughJobFiles) {
    here.level = Level::kWarning;
    here.remedy = "Each segment takes one. Raise it in /etc/security/limits.conf, or with:";
    here.lines = {"ulimit -n 4096"};
  }
  if (!daemon.pid) return;
  const auto limit =
      NumberAfter(ReadText(fmt::format("/proc/{}/limits", *daemon.pid)), "Max open files");
  if (!limit) return;
  const bool enough = *limit >= kEnoughDaemonFiles;
  findings.push_back({enough ? Level::kOk : Level::kWarning, "open files",
                      fmt::format("{} for mtierd", *limit),
                      enough ? ""
                             : "Each client takes three, and each segment one. Raise its hard "
                               "limit (LimitNOFILE=524288 in its unit), and restart it."});
}

// The GPU driver pins memory without regard to this limit. RDMA does not.
Finding CheckLockedMemory() {
  const uint64_t limit = OwnLimit(RLIMIT_MEMLOCK);
  if (limit == RLIM_INFINITY) return {Level::kOk, "locked memory", "unlimited"};
  if (Entries("/sys/class/infiniband").empty()) {
    return {Level::kOk, "locked memory",
            FormatSize(limit) + ", which matters only for RDMA, and there is no such device"};
  }
  return {Level::kWarning, "locked memory",
          FormatSize(limit) + ", which bounds what RDMA to a dpu bank can register",
          "Set memlock to unlimited in /etc/security/limits.conf; in a unit, "
          "LimitMEMLOCK=infinity; in Docker, --ulimit memlock=-1."};
}

Finding CheckMemory(const DaemonState& daemon) {
  if (daemon.answered && !daemon.pid) {
    return {Level::kNote, "memory", "mtierd's own limits cannot be seen from this PID namespace",
            "Run doctor on the host too."};
  }
  uint64_t most = mtier_physical_memory();
  for (const Cgroup& cgroup : CgroupsOf(daemon.pid ? std::to_string(*daemon.pid) : "self")) {
    most = std::min(most, cgroup.Limit().value_or(most));
  }
  const bool confined = most < mtier_physical_memory();
  const std::string bound =
      fmt::format("the {} of {}", FormatSize(most), confined ? "its cgroup limit" : "this machine");
  if (!daemon.answered) {
    return {Level::kOk, "memory", "a daemon started here would have " + bound};
  }
  uint64_t promised = 0;
  for (const BankInfo& bank : daemon.banks) {
    if (bank.kind == "host") promised += bank.capacity_bytes;
  }
  const std::string sum = "mtierd's host banks add up to " + FormatSize(promised);
  if (promised < most) return {Level::kOk, "memory", fmt::format("{}, within {}", sum, bound)};
  return {Level::kWarning, "memory",
          fmt::format("{}, so leases will be refused at {} before they are full", sum, bound),
          confined ? "Make them smaller, or raise the limit: MemoryMax and MemoryHigh in its unit, "
                     "or the container's."
                   : "Make them smaller, and let them overflow to a disk bank."};
}

}  // namespace

void CheckMachine(const DaemonState& daemon, Findings& findings) {
  findings.push_back(CheckHugePages());
  CheckFiles(daemon, findings);
  findings.push_back(CheckLockedMemory());
  findings.push_back(CheckMemory(daemon));
}

}  // namespace mtier::ctl
