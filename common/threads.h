#pragma once

#include <csignal>
#include <functional>
#include <thread>

namespace mtier {

/// A thread that is started while this lives, by a library too, takes no signals but faults.
class SignalsBlocked {
 public:
  SignalsBlocked();
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked();

 private:
  sigset_t before_{};
};

/// Starts a named thread that takes no signals, so that they still reach the program's own.
std::thread StartThread(const char* name, std::function<void()> body);

/// How many CPUs the calling thread may run on.
unsigned UsableCpus();

}  // namespace mtier
