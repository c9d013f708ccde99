// A directory under TMPDIR, whose users each hold a shared lock on it. It is removed only under the
// exclusive lock. A scheduler kills a job's processes all at once, and then none is left to remove
// it. So whoever makes the next one removes those that nobody holds.
#pragma once

#include <filesystem>
#include <string_view>

#include "common/fd.h"

namespace mtier::ctl {

/// Where this user's directory with that key is, on this machine.
std::filesystem::path PrivateDirectoryPath(std::string_view key);

/// Makes it if need be, and returns the shared lock. Throws Failure if other users could use it.
Fd HoldPrivateDirectory(const std::filesystem::path& path);

/// Whether it did, which it cannot while others hold it. `lock` is LOCK_EX, with LOCK_NB or not.
bool RemoveIfUnused(const Fd& directory, const std::filesystem::path& path, int lock);

}  // namespace mtier::ctl
