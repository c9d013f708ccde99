#pragma once

#include <string>
#include <vector>

#include "common/fd.h"
#include "daemon/agent/settings.h"

namespace mtier::daemon::agent {

struct Port {
  Fd socket;  // listening, and not blocking
  std::string address;
};

/// One for each of this machine's addresses that `listen` names, all with the same number. Throws
/// Failure, naming the setting.
std::vector<Port> OpenPorts(const Settings& settings);

/// Whether the host is this machine, leaving the port alone: a running agent may have it.
void CheckHost(Settings settings);

}  // namespace mtier::daemon::agent
