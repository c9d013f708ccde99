#pragma once

#include <string>

namespace mtier::ctl {

/// Checks the daemon, if there is one, and the machine. Changes nothing. Returns the exit status.
int Doctor(const std::string& socket, bool json);

}  // namespace mtier::ctl
