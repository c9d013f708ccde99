#include "client/ctl/private_daemon.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>

#include "client/ctl/private_directory.h"
#include "client/ctl/process.h"
#include "common/failure.h"
#include "common/random.h"

namespace mtier::ctl {
namespace {

namespace fs = std::filesystem;

std::string DaemonProgram() {
  std::error_code ignored;
  const fs::path beside = fs::read_symlink("/proc/self/exe", ignored).replace_filename("mtierd");
  return beside.is_absolute() && fs::exists(beside, ignored) ? beside : "mtierd";
}

}  // namespace

PrivateDaemon::~PrivateDaemon() {
  supervisor_.Reset();
  if (cleaner_ > 0) waitpid(cleaner_, nullptr, 0);
  RemoveDirectory();
}

std::string PrivateDaemon::Start(const Arguments& args) {
  if (args.socket.empty()) {
    directory_ = PrivateDirectoryPath(std::to_string(RandomId()));
    hold_ = HoldPrivateDirectory(directory_);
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

void PrivateDaemon::RunCleaner(const std::vector<std::string>& daemon_command) {
  supervisor_.Reset();
  LeaveSignalsToTheJob();
  try {
    waitpid(Spawn(daemon_command, ". Put it beside mtierctl or on PATH"), nullptr, 0);
  } catch (const Failure& failure) {
    fmt::print(stderr, "mtierctl: {}\n", failure.what());
  }
  RemoveDirectory();
  _exit(0);
}

void PrivateDaemon::RemoveDirectory() const {
  std::error_code ignored;
  if (!directory_.empty()) fs::remove_all(directory_, ignored);
}

}  // namespace mtier::ctl
