#pragma once

#include <string>
#include <vector>

namespace mtier::ctl {

/// Runs `command` against a daemon of its own, with these bank SPECs, on `socket` or, if that is
/// empty, in a private directory. Returns the command's exit status as a shell would give it.
int RunWithDaemon(const std::vector<std::string>& command, const std::vector<std::string>& banks,
                  const std::string& socket);

}  // namespace mtier::ctl
