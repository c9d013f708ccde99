#pragma once

#include <optional>
#include <string>
#include <vector>

#include "daemon/config/settings.h"

namespace mtier::daemon {

inline const std::vector<std::string_view> kTopKeys = {"socket", "socket_mode", "admin_group",
                                                       "bank",   "agent",       "metrics"};

struct ConfigFile {
  Table top;
  std::vector<Table> banks;
  std::optional<Table> agent;
  std::optional<Table> metrics;
};

/// Reads TOML in UTF-8, or in UTF-16 with a byte order mark. Throws Failure with file and line.
ConfigFile ReadConfigFile(const std::string& path);

}  // namespace mtier::daemon
