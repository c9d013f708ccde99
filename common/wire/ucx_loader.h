// Finds and loads libmtier_ucx.so, and undoes what loading UCX does to a process.
#pragma once

#include <filesystem>
#include <optional>

#include "common/wire/ucx_plugin/api.h"

namespace mtier::wire::ucx {

/// Beside the library that holds this code, or in the library directory beside the program's.
std::optional<std::filesystem::path> FindPlugin();

/// Packages bring the plug-in to machines that have no UCX. This loads neither.
bool UcxIsInstalled();

/// Loads it on first use, for good. Throws Failure, also in the child of a process that has called
/// this: UCX's thread is not there, and its epoll set is the parent's.
const Plugin& LoadPlugin();

}  // namespace mtier::wire::ucx
