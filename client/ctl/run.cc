#include "client/ctl/run.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <optional>

#include "common/failure.h"
#include "common/fd.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

namespace fs = std::filesystem;

constexpr int kNotExecutable = 126;
constexpr int kNoSuchCommand = 127;
constexpr int kKilledBy = 128;

// Returns 0 or an errno value. The child starts with no signal blocked.
int Spawn(const std::vector<std::string>& command, short flags, pid_t& child) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, static_cast<short>(flags | POSIX_SPAWN_SETSIGMASK));
  const int error =
      posix_spawnp(&child, arguments[0], nullptr, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  return error;
}

class PrivateDirectory {
 public:
  PrivateDirectory() : path_(fs::temp_directory_path() / "mtier-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) FailErrno(errno, "create " + Quote(path_));
  }
  PrivateDirectory(const PrivateDirectory&) = delete;
  PrivateDirectory& operator=(const PrivateDirectory&) = delete;
  ~PrivateDirectory() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

// Ends with this process, however that ends. It has a session of its own, so that Ctrl-C reaches
// only the command, which may still want its tensors.
class PrivateDaemon {
 public:
  PrivateDaemon(const std::string& socket, const std::vector<std::string>& banks) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0) FailErrno(errno, "start mtierd");
    supervisor_.Reset(ends[0]);
    fcntl(supervisor_.get(), F_SETFD, FD_CLOEXEC);
    const Fd theirs(ends[1]);
    std::vector<std::string> command = {Program(),
                                        "--config=/dev/null",
                                        "--socket",
                                        socket,
                                        "--socket-mode=0600",
                                        "--log-level=warning",
                                        "--supervisor-fd",
                                        std::to_string(theirs.get())};
    for (const std::string& bank : banks) command.insert(command.end(), {"--bank", bank});
    if (const int error = Spawn(command, POSIX_SPAWN_SETSID, pid_)) {
      Fail(Code::kNotFound, "cannot run mtierd: {}. Put it beside mtierctl or on PATH",
           ErrnoText(error));
    }
  }
  PrivateDaemon(const PrivateDaemon&) = delete;
  PrivateDaemon& operator=(const PrivateDaemon&) = delete;
  ~PrivateDaemon() {
    supervisor_.Reset();
    waitpid(pid_, nullptr, 0);
  }

  /// False if it has ended instead, after saying why.
  bool AwaitReady() const {
    char byte = 0;
    return read(supervisor_.get(), &byte, 1) == 1;
  }

 private:
  static std::string Program() {
    std::error_code ignored;
    const fs::path beside = fs::read_symlink("/proc/self/exe", ignored).replace_filename("mtierd");
    return beside.is_absolute() && fs::exists(beside, ignored) ? beside : "mtierd";
  }

  Fd supervisor_;
  pid_t pid_ = 0;
};

int RunToEnd(const std::vector<std::string>& command) {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}) {
    sigaddset(&signals, signal);
  }
  std::signal(SIGCHLD, SIG_DFL);  // if it was ignored, the status would be thrown away
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  pid_t child = 0;
  if (const int error = Spawn(command, 0, child)) {
    fmt::print(stderr, "mtierctl: cannot run {}: {}\n", Quote(command.front()), ErrnoText(error));
    return error == ENOENT ? kNoSuchCommand : kNotExecutable;
  }
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    siginfo_t info{};
    const int signal = sigwaitinfo(&signals, &info);
    // What the terminal sends has reached the command already.
    const bool typed = info.si_code == SI_KERNEL && (signal == SIGINT || signal == SIGQUIT);
    if (signal > 0 && signal != SIGCHLD && !typed) kill(child, signal);
  }
  return WIFSIGNALED(status) ? kKilledBy + WTERMSIG(status) : WEXITSTATUS(status);
}

}  // namespace

int RunWithDaemon(const std::vector<std::string>& command, const std::vector<std::string>& banks,
                  const std::string& socket) {
  std::optional<PrivateDirectory> directory;
  const std::string path =
      fs::absolute(socket.empty() ? directory.emplace().path() + "/mtierd.sock" : socket);
  const PrivateDaemon daemon(path, banks);
  if (!daemon.AwaitReady()) Fail(Code::kInternal, "mtierd did not start");
  setenv("MTIER_SOCKET", path.c_str(), 1);
  return RunToEnd(command);
}

}  // namespace mtier::ctl
