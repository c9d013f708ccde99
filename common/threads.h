#pragma once

#include <functional>
#include <thread>

namespace mtier {

/// Starts a named thread that takes no signals, so that they still reach the program's own.
std::thread StartThread(const char* name, std::function<void()> body);

/// How many CPUs the calling thread may run on.
unsigned UsableCpus();

}  // namespace mtier
