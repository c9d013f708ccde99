#pragma once

#include <string>
#include <vector>

#include "daemon/config/settings.h"

namespace mtier::daemon {

struct ConfigFile {
  Table top;
  std::vector<Table> banks;
};

/// Reads TOML in UTF-8, or in UTF-16 with a byte order mark. Throws Failure with file and line.
ConfigFile ReadConfigFile(const std::string& path);

}  // namespace mtier::daemon
