// What the daemon tells systemd, and how it writes to the journal. All of it is harmless without.
#pragma once

#include <chrono>
#include <optional>
#include <string>

namespace mtier::daemon {

/// Whether this very process is a unit's main one, and not a child that has its environment.
bool IsSystemdService();

/// How often systemd wants a sign of life, if it does.
std::optional<std::chrono::microseconds> WatchdogInterval();

/// Sends the log to standard error: with times, or for the journal with priorities.
void SetUpLog(const std::string& level);

}  // namespace mtier::daemon
