#pragma once

#include <memory>

#include "daemon/banks/bank.h"

namespace mtier::daemon {

/// Segments are memfds of the node's RAM.
std::unique_ptr<Bank> OpenHostBank(const Table& settings);

}  // namespace mtier::daemon
