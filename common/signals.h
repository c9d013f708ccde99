// Signals that a program takes when it is ready to, instead of in a handler.
#pragma once

#include <csignal>
#include <initializer_list>
#include <string_view>

#include "common/fd.h"

namespace mtier {

sigset_t SignalSet(std::initializer_list<int> signals);

/// Blocks them in this thread, and in those that it starts. The descriptor is readable while one is
/// pending. Throws Failure, which names `action`.
Fd CatchSignals(std::initializer_list<int> signals, std::string_view action);

/// Takes one from that descriptor; 0 if it cannot be read.
int NextSignal(const Fd& caught);

}  // namespace mtier
