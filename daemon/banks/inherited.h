// What an earlier run of the daemon made, and this one has taken over.
#pragma once

#include <memory>

#include "daemon/banks/bank.h"

namespace mtier::daemon {

/// One that a client has declared. It is only counted: the client's handle is all that keeps it.
std::unique_ptr<Segment> InheritSegment(Bank& bank, uint64_t size);

/// A share's sealed segment, from the descriptor that an earlier run exported as `type`.
std::unique_ptr<Segment> InheritSegment(Bank& bank, uint64_t size, v1::HandleType type,
                                        const Fd& exported);

/// Stands for a bank that has left the configuration, so that its shares can still be read.
std::unique_ptr<Bank> NewAbsentBank(v1::BankKind kind, v1::HandleType type, std::string gpu_uuid);

}  // namespace mtier::daemon
