// Starting other programs.
#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>
#include <vector>

namespace mtier::ctl {

/// Runs `command` in a child that has no signal blocked, and is told to end if this process dies.
/// If it cannot be run, the child prints why, followed by `remedy`.
pid_t Spawn(const std::vector<std::string>& command, std::string_view remedy);

/// For a helper that must outlast the job's program. A terminal signals its whole session, and a
/// scheduler may signal every process of the job.
void LeaveSignalsToTheJob();

/// Runs `command` to its end, and returns its status as a shell gives it.
int RunForwardingSignals(const std::vector<std::string>& command);

}  // namespace mtier::ctl
