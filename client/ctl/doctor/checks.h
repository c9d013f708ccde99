// The doctor's checks. Each adds what it finds, good or bad, and throws nothing for a fault.
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/cgroups.h"
#include "mtier/mtier.hpp"

namespace mtier::ctl {

/// A note is no fault. With a warning it works, but slower than it could, or not for long.
enum class Level { kOk, kNote, kWarning, kFailure };

struct Finding {
  Level level;
  std::string check, message, remedy;
  /// Commands or configuration for the remedy, to be copied as they are.
  std::vector<std::string> lines;
};
using Findings = std::vector<Finding>;

struct DaemonState {
  /// Nothing listens on its socket.
  bool absent = false;
  bool answered = false;
  /// In this PID namespace. Empty for a daemon outside it.
  std::optional<pid_t> pid;
  std::vector<BankInfo> banks;
};

DaemonState CheckDaemon(const std::string& socket, Findings& findings);
void CheckBanks(const DaemonState& daemon, Findings& findings);
void CheckMachine(const DaemonState& daemon, Findings& findings);
void CheckGpus(const DaemonState& daemon, Findings& findings);

inline bool Contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

/// In order, and none if the directory cannot be read.
inline std::set<std::filesystem::path> Entries(const std::filesystem::path& directory) {
  std::error_code ignored;
  return {std::filesystem::directory_iterator(directory, ignored), {}};
}

}  // namespace mtier::ctl
