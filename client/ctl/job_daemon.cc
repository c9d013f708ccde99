// A job's processes meet in a directory whose name each can work out. Each member holds a shared
// lock on it. A keeper process owns the daemon, and waits for the exclusive lock, which it gets
// once every member has gone.
#include "client/ctl/job_daemon.h"

#include <fcntl.h>
#include <sys/file.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <fstream>
#include <vector>

#include "client/ctl/private_daemon.h"
#include "client/ctl/private_directory.h"
#include "client/ctl/process.h"
#include "common/cgroups.h"
#include "common/failure.h"
#include "common/slurm.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

// Holds the daemon's socket's path. Its lock is held while a daemon is started.
constexpr const char* kSocketFile = "socket";
// Takes the output of the keeper and the daemon, whose shared lock on it lasts until they end.
constexpr const char* kLogFile = "log";

// A scheduler ends a job by its cgroup, so a daemon must not serve another's. Slurm gives each
// task its own.
std::string JobKey() {
  std::string job = SlurmJob();
  job += job.empty() ? ReadText("/proc/self/cgroup") : "." + Environment("SLURM_STEP_ID");
  return job + mtier_version();
}

Fd OpenLocked(const std::filesystem::path& path, int flags, int lock) {
  Fd file(open(path.c_str(), flags | O_CLOEXEC, 0600));
  if (!file || flock(file.get(), lock) != 0) FailErrno(errno, "lock " + Quote(path.native()));
  return file;
}

// As closefrom does, which needs glibc 2.34.
void CloseFrom(int first) {
  std::vector<int> listed;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    listed.push_back(std::stoi(entry.path().filename()));
  }
  for (const int fd : listed) {
    if (fd >= first) close(fd);
  }
}

}  // namespace

bool DaemonAnswers(const std::string& socket) try {
  Connect(socket, MTIER_OBSERVER);
  return true;
} catch (const Error& error) {
  if (error.status() != MTIER_UNAVAILABLE) throw;
  return false;
}

JobDaemon::JobDaemon() : directory_(PrivateDirectoryPath(JobKey())) {}

// The last member waits for the daemon, since a scheduler kills whatever is left after it.
JobDaemon::~JobDaemon() {
  const Fd log(openat(membership_.get(), kLogFile, O_RDWR | O_CLOEXEC));
  if (!RemoveIfUnused(membership_, directory_, LOCK_EX | LOCK_NB)) return;
  membership_.Reset();
  flock(log.get(), LOCK_EX);
}

std::string JobDaemon::Join() {
  membership_ = HoldPrivateDirectory(directory_);
  const Fd starting = OpenLocked(directory_ / kSocketFile, O_RDWR | O_CREAT, LOCK_EX);
  const std::string socket = ReadText(directory_ / kSocketFile);
  return !socket.empty() && DaemonAnswers(socket) ? socket : StartKeeper();
}

std::string JobDaemon::StartKeeper() const {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) FailErrno(errno, "start mtierd");
  const Fd ready(ends[0]);
  Fd theirs(ends[1]);
  const pid_t keeper = fork();
  if (keeper < 0) FailErrno(errno, "start mtierd");
  if (keeper == 0) RunKeeper(theirs);
  theirs.Reset();
  if (char byte = 0; read(ready.get(), &byte, 1) != 1) {
    Fail(Code::kInternal, "cannot start a private daemon: {}",
         Trim(ReadText(directory_ / kLogFile)));
  }
  return ReadText(directory_ / kSocketFile);
}

void JobDaemon::RunKeeper(const Fd& ready) const {
  LeaveSignalsToTheJob();
  unsetenv(kSlurmTasksVariable);  // this daemon is for them all
  try {
    // It outlives its starter, so it may keep none of that one's locks or pipes.
    const int log =
        OpenLocked(directory_ / kLogFile, O_RDWR | O_CREAT | O_TRUNC, LOCK_SH).Release();
    dup2(ready.get(), STDOUT_FILENO);
    dup2(log, STDERR_FILENO);
    if (const int null = open("/dev/null", O_RDONLY); null >= 0) dup2(null, STDIN_FILENO);
    CloseFrom(STDERR_FILENO + 1);
    std::signal(SIGPIPE, SIG_IGN);
    const Fd directory(open(directory_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    PrivateDaemon daemon;
    const std::string socket = daemon.Start({});
    if (!(std::ofstream(directory_ / kSocketFile) << socket << std::flush)) {
      FailErrno(errno, "write to " + Quote(directory_.native()));
    }
    std::ignore = write(STDOUT_FILENO, "\n", 1);
    RemoveIfUnused(directory, directory_, LOCK_EX);
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
  }
  _exit(0);
}

}  // namespace mtier::ctl
