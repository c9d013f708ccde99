#include "common/signals.h"

#include <sys/signalfd.h>

#include <cerrno>

#include "common/failure.h"

namespace mtier {

sigset_t SignalSet(std::initializer_list<int> signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : signals) sigaddset(&set, signal);
  return set;
}

Fd CatchSignals(std::initializer_list<int> signals, std::string_view action) {
  const sigset_t set = SignalSet(signals);
  Fd caught(signalfd(-1, &set, SFD_CLOEXEC));
  if (!caught) FailErrno(errno, action);
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
  return caught;
}

int NextSignal(const Fd& caught) {
  signalfd_siginfo info{};
  const bool whole = read(caught.get(), &info, sizeof info) == sizeof info;
  return whole ? static_cast<int>(info.ssi_signo) : 0;
}

}  // namespace mtier
