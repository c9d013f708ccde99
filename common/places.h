// Where mtier's own files are.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace mtier {

/// A library that is installed with the program or library that asks.
std::optional<std::filesystem::path> FindOwnLibrary(const char* file);

/// Where a client looks for the daemon, in order. With `named` empty, the environment says.
std::vector<std::string> SocketPaths(std::string named);

/// Empty if neither XDG_CACHE_HOME nor HOME says.
std::filesystem::path UserCacheDirectory();

}  // namespace mtier
