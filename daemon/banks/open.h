// From a bank's configuration to a bank of its kind.
#pragma once

#include "daemon/banks/bank.h"

namespace mtier::daemon {

/// Checks the settings against the machine. Throws Failure with the file and line.
std::unique_ptr<Bank> OpenBank(const BankConfig& config);

/// Tries the disk bank that nobody asked for, if there is one, and takes it out if it cannot be
/// used. Only with `start` does it touch the disk. Returns the fallback in words, or "".
std::string DropUnusableDefault(std::vector<BankConfig>& banks, bool start);

}  // namespace mtier::daemon
