// mtierctl run: a command, with a daemon of its own.
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <filesystem>

#include "client/ctl/verbs.h"
#include "common/failure.h"
#include "common/fd.h"
#include "common/signals.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

namespace fs = std::filesystem;

constexpr int kNotExecutable = 126;
constexpr int kNoSuchCommand = 127;
constexpr int kKilledBy = 128;

// Runs `command` in a child that has no signal blocked, and is told to end if this process dies.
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

std::string DaemonProgram() {
  std::error_code ignored;
  const fs::path beside = fs::read_symlink("/proc/self/exe", ignored).replace_filename("mtierd");
  return beside.is_absolute() && fs::exists(beside, ignored) ? beside : "mtierd";
}

// Ends with this process, however that ends. It has a session of its own, so that Ctrl-C reaches
// only the command, which may still want its tensors. Its parent is a cleaner process, which
// removes the socket's temporary directory even if this one is killed.
class PrivateDaemon {
 public:
  PrivateDaemon() = default;
  PrivateDaemon(const PrivateDaemon&) = delete;
  PrivateDaemon& operator=(const PrivateDaemon&) = delete;
  ~PrivateDaemon() {
    supervisor_.Reset();
    if (cleaner_ > 0) waitpid(cleaner_, nullptr, 0);
    RemoveDirectory();
  }

  /// Returns its socket, once it is ready.
  std::string Start(const Arguments& args) {
    if (args.socket.empty()) {
      std::string name = fs::temp_directory_path() / "mtier-XXXXXX";
      if (mkdtemp(name.data()) == nullptr) FailErrno(errno, "create " + Quote(name));
      directory_ = name;
    }
    std::string socket =
        fs::absolute(args.socket.empty() ? directory_ + "/mtierd.sock" : args.socket);
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0) FailErrno(errno, "start mtierd");
    supervisor_.Reset(ends[0]);
    fcntl(supervisor_.get(), F_SETFD, FD_CLOEXEC);
    Fd theirs(ends[1]);
    std::vector<std::string> command = {DaemonProgram(), "--config=/dev/null", "--socket=" + socket,
                                        "--socket-mode=0600", "--log-level=warning"};
    command.push_back(fmt::format("--supervisor-fd={}", theirs.get()));
    command.emplace_back(args.socket.empty() ? "--temporary" : "--require-gpus");
    for (const std::string& bank : args.bank_specs) command.insert(command.end(), {"--bank", bank});
    if ((cleaner_ = fork()) < 0) FailErrno(errno, "start mtierd");
    if (cleaner_ == 0) RunCleaner(command);
    theirs.Reset();
    char ready = 0;  // a daemon that ends instead has printed why
    if (read(supervisor_.get(), &ready, 1) != 1) Fail(Code::kInternal, "mtierd did not start");
    return socket;
  }

 private:
  [[noreturn]] void RunCleaner(const std::vector<std::string>& daemon_command) {
    supervisor_.Reset();
    setsid();
    try {
      waitpid(Spawn(daemon_command, ". Put it beside mtierctl or on PATH"), nullptr, 0);
    } catch (const Failure& failure) {
      fmt::print(stderr, "mtierctl: {}\n", failure.what());
    }
    RemoveDirectory();
    _exit(0);
  }
  void RemoveDirectory() const {
    std::error_code ignored;
    if (!directory_.empty()) fs::remove_all(directory_, ignored);
  }

  std::string directory_;
  Fd supervisor_;
  pid_t cleaner_ = 0;
};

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

}  // namespace

int RunWithDaemon(const Arguments& args) {
  PrivateDaemon daemon;
  setenv("MTIER_SOCKET", daemon.Start(args).c_str(), 1);
  return RunForwardingSignals(args.command);
}

}  // namespace mtier::ctl
