#pragma once

#include <optional>
#include <string>
#include <vector>

#include "daemon/config/settings.h"

namespace mtier::daemon {

struct ConfigFile {
  Table top;
  std::vector<Table> banks;
  std::optional<Table> agent;
  std::optional<Table> metrics;
};

/// Throws Failure with file and line.
ConfigFile ReadConfigFile(const std::string& path);

}  // namespace mtier::daemon
