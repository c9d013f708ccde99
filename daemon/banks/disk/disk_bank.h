#pragma once

#include <memory>

#include "daemon/banks/bank.h"

namespace mtier::daemon {

/// Segments are files in one directory. Only shares have names there, and outlive the daemon.
std::unique_ptr<Bank> OpenDiskBank(const Table& settings, BankRole role);

/// Whether a disk bank has stored any share there. False if it cannot be read.
bool HoldsShares(const std::string& directory);

}  // namespace mtier::daemon
