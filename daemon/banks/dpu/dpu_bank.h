// A bank of an agent. This daemon counts its own clients' leases there and gives them tickets; the
// agent has the memory and the shares, and the last word on whether there is room.
#pragma once

#include "daemon/banks/bank.h"

namespace mtier::daemon {

/// Checks the settings and reads the token, without touching the network. Throws Failure.
std::unique_ptr<Bank> OpenDpuBank(const Table& settings);

}  // namespace mtier::daemon
