#include "client/ctl/process.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "common/failure.h"
#include "common/signals.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

constexpr int kNotExecutable = 126;
constexpr int kNoSuchCommand = 127;
constexpr int kKilledBy = 128;

}  // namespace

pid_t Spawn(const std::vector<std::string>& command, std::string_view remedy) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) FailErrno(errno, "start a process");
  if (child > 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (getppid() != parent) _exit(kKilledBy + SIGTERM);
  const sigset_t none = SignalSet({});
  sigprocmask(SIG_SETMASK, &none, nullptr);
  execvp(arguments[0], arguments.data());
  const int error = errno;
  fmt::print(stderr, "mtierctl: cannot run {}: {}{}\n", Quote(command.front()), ErrnoText(error),
             remedy);
  _exit(error == ENOENT ? kNoSuchCommand : kNotExecutable);
}

void LeaveSignalsToTheJob() {
  setsid();
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_BLOCK, &all, nullptr);
}

int RunForwardingSignals(const std::vector<std::string>& command) {
  const sigset_t signals = SignalSet({SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2});
  std::signal(SIGCHLD, SIG_DFL);  // if it was ignored, the status would be thrown away
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  const pid_t child = Spawn(command, "");
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    siginfo_t info{};
    const int signal = sigwaitinfo(&signals, &info);
    // A signal from the terminal has reached the command already.
    const bool typed = info.si_code == SI_KERNEL && (signal == SIGINT || signal == SIGQUIT);
    if (signal > 0 && signal != SIGCHLD && !typed) kill(child, signal);
  }
  return WIFSIGNALED(status) ? kKilledBy + WTERMSIG(status) : WEXITSTATUS(status);
}

}  // namespace mtier::ctl
