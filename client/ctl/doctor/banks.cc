// Each bank's state, and what it has fallen back to.
#include <fmt/format.h>

#include <algorithm>

#include "client/ctl/doctor/checks.h"
#include "client/ctl/formatting.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

struct Advice {
  /// Part of the daemon's text for the fall-back.
  const char* keyword;
  Level level;
  const char* remedy;
};

constexpr const char* kBetterFileSystem =
    "Put the bank's path on a local ext4 or XFS file system; in a container, on a volume.";

constexpr const char* kOfflineAgentRemedy =
    "Check that its agent runs, that its address can be reached, and that both ends have the same "
    "token. The bank comes back by itself, but a new token needs a restart.";
constexpr const char* kOfflineGpuRemedy =
    "The bank comes online by itself once the daemon can use its GPU. Mend a wrong setting, and "
    "reload. If only the service sees no GPU: systemctl restart mtier-gpu-devices mtierd";

// The first that matches is used.
constexpr Advice kAdvice[] = {
    {"no disk bank", Level::kWarning,
     "Give the daemon a local cache directory that it can write, or configure a disk bank."},
    {"MADV_COLLAPSE", Level::kWarning,
     "Mend huge pages as below, or allow madvise to the daemon, and restart it. To do without, "
     "set huge_pages = \"off\"."},
    {"no huge ones free", Level::kWarning,
     "Memory is fragmented. As root: echo 1 > /proc/sys/vm/compact_memory"},
    {"mbind", Level::kWarning,
     "Allow the daemon mbind: in Docker with --cap-add SYS_NICE, and in a unit by keeping it in "
     "SystemCallFilter."},
    {"pidfd_open", Level::kWarning,
     "Run Linux 5.3 or later, and allow pidfd_open in the daemon's seccomp profile. Until then, a "
     "dead client's leases may last as long as its children."},
    {"O_DIRECT", Level::kWarning, kBetterFileSystem},
    {"O_TMPFILE", Level::kWarning, kBetterFileSystem},
    {"fallocate", Level::kWarning, kBetterFileSystem},
    {"F_SETLEASE", Level::kWarning,
     "Put the bank's path on a local file system, and keep sysctl fs.leases-enable at 1."},
    {"has no fabric handles", Level::kNote, "Nothing to mend: fd handles serve the whole node."},
    {"imex", Level::kNote,
     "fd handles serve the whole node. For fabric handles, give the daemon's user an IMEX channel "
     "and restart it."},
    {"no RDMA device", Level::kNote, "Nothing to mend, unless both ends should have RDMA."},
    {"UCX plug-in", Level::kWarning, "Install UCX and mtier's UCX plug-in at both ends."},
    {"UCX", Level::kWarning, "Mend that to get RDMA. To do without, set transport = \"tcp\"."},
    {"", Level::kWarning, "See the daemon's log: journalctl -u mtierd"},
};

Finding CheckState(const BankInfo& bank) {
  const std::string name = Quote(bank.name);
  if (IsRetired(bank)) {
    return {
        Level::kNote, "bank",
        fmt::format("{} is retired: it is no longer configured, and keeps the {} that it holds",
                    name, FormatSize(bank.leased_bytes)),
        bank.leased_bytes == 0 ? "" : "mtierctl clients and mtierctl shares show whose that is."};
  }
  if (!IsReady(bank)) {
    return {Level::kFailure, "bank", fmt::format("{} is {}: {}", name, bank.state, bank.detail),
            bank.kind == "gpu" ? kOfflineGpuRemedy : kOfflineAgentRemedy};
  }
  const std::string facts =
      fmt::format("{}, {}, {}: {}", name, bank.kind, FormatSize(bank.capacity_bytes), bank.detail);
  // The detail names the remedy.
  if (bank.kind == "dpu" && Contains(bank.detail, ", unusable: ")) {
    return {Level::kFailure, "bank", facts};
  }
  if (bank.leased_bytes <= bank.capacity_bytes) return {Level::kOk, "bank", facts};
  return {Level::kWarning, "bank",
          fmt::format("{} grants nothing: {} are leased, and its size is {}", name,
                      FormatSize(bank.leased_bytes), FormatSize(bank.capacity_bytes)),
          "Free tensors or shares, or make it larger with mtierctl resize."};
}

}  // namespace

void CheckBanks(const DaemonState& daemon, Findings& findings) {
  for (const BankInfo& bank : daemon.banks) findings.push_back(CheckState(bank));

  // The daemon's own fall-backs come with every bank, and are reported once.
  std::set<std::string> reported;
  for (const BankInfo& bank : daemon.banks) {
    for (const std::string& fallback : bank.fallbacks) {
      if (IsRetired(bank) || !reported.insert(fallback).second) continue;
      std::vector<std::string> names;
      for (const BankInfo& other : daemon.banks) {
        if (std::ranges::count(other.fallbacks, fallback) > 0) names.push_back(Quote(other.name));
      }
      const Advice& advice = *std::ranges::find_if(
          kAdvice, [&](const Advice& one) { return Contains(fallback, one.keyword); });
      findings.push_back({advice.level, "fall-back",
                          fmt::format("{} fell back to {}", fmt::join(names, ", "), fallback),
                          advice.remedy});
    }
  }
}

}  // namespace mtier::ctl
