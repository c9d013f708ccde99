// The limits on this process, which jobs started beside it share, and on the daemon.
#include <fmt/core.h>
#include <sys/resource.h>

#include "client/ctl/doctor/checks.h"
#include "common/sizes.h"

namespace mtier::ctl {
namespace {

// A job takes a descriptor for each segment, and the daemon three more for each client.
constexpr uint64_t kEnoughJobFiles = 1024;
constexpr uint64_t kEnoughDaemonFiles = 4096;

uint64_t OwnLimit(int resource) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return limit.rlim_cur;
}

void CheckFiles(const Patient& patient, Findings& findings) {
  const uint64_t own = OwnLimit(RLIMIT_NOFILE);
  Finding& here = findings.emplace_back(
      Finding{Level::kOk, "open files", fmt::format("{} for jobs started here", own)});
  if (own < kEnoughJobFiles) {
    here.level = Level::kWarning;
    here.remedy = "Each segment takes one. Raise it in /etc/security/limits.conf, or with:";
    here.lines = {"ulimit -n 4096"};
  }
  if (!patient.pid) return;
  const auto daemon =
      NumberAfter(ReadText(fmt::format("/proc/{}/limits", *patient.pid)), "Max open files");
  if (!daemon) return;
  const bool enough = *daemon >= kEnoughDaemonFiles;
  findings.push_back({enough ? Level::kOk : Level::kWarning, "open files",
                      fmt::format("{} for mtierd", *daemon),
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

// The least limit of a process's cgroup and those above it, in either version of cgroups.
std::optional<uint64_t> CgroupLimit(const std::string& process) {
  std::optional<uint64_t> least;
  for (const Cgroup& cgroup : CgroupsOf(process)) {
    if (const auto limit = cgroup.Limit(); limit && (!least || *limit < *least)) least = limit;
  }
  return least;
}

Finding CheckMemory(const Patient& patient) {
  if (patient.answered && !patient.pid) {
    return {Level::kNote, "memory", "mtierd's own limits cannot be seen from this PID namespace",
            "Run doctor on the host too."};
  }
  const auto limit = CgroupLimit(patient.pid ? std::to_string(*patient.pid) : "self");
  const bool confined = limit && *limit < mtier_physical_memory();
  const uint64_t most = confined ? *limit : mtier_physical_memory();
  const std::string bound =
      fmt::format("the {} of {}", FormatSize(most), confined ? "its cgroup limit" : "this machine");
  if (!patient.answered) {
    return {Level::kOk, "memory", "a daemon started here would have " + bound};
  }
  uint64_t promised = 0;
  for (const BankInfo& bank : patient.banks) {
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

void CheckLimits(const Patient& patient, Findings& findings) {
  CheckFiles(patient, findings);
  findings.push_back(CheckLockedMemory());
  findings.push_back(CheckMemory(patient));
}

}  // namespace mtier::ctl
