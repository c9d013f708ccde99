#include "daemon/banks/gpu/probe.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <cerrno>
#include <climits>
#include <csignal>

#include "common/failure.h"
#include "common/gpu_uuid.h"
#include "common/unix_socket.h"
#include "daemon/banks/gpu/gpu_bank.h"

namespace mtier::daemon {
namespace {

// The answer is one of these, and then the UUIDs or the problem.
constexpr char kProbePassed = '+';
constexpr char kProbeFailed = '-';
// Without persistence mode, cuInit takes seconds for each GPU.
constexpr unsigned kProbeSeconds = 120;

// Returns an errno value.
int SpawnGpuProbe(pid_t& child, const Fd& output) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDOUT_FILENO);
  // What the driver prints would be in the log at every retry.
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  std::string name = "mtierd";
  std::string flag = kProbeGpusFlag;
  const std::array<char*, 3> arguments = {name.data(), flag.data(), nullptr};
  // This is the running program even after an upgrade has replaced its file.
  const int error =
      posix_spawn(&child, "/proc/self/exe", &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

}  // namespace

GpuProbe ProbeGpus(const std::atomic<bool>& cancelled) {
  std::array ends = {-1, -1};
  int error = pipe2(ends.data(), O_CLOEXEC) == 0 ? 0 : errno;
  const Fd input(ends[0]);
  pid_t child = 0;
  if (error == 0) error = SpawnGpuProbe(child, Fd(ends[1]));
  if (error != 0)
    return {.problem = "cannot start a process to look for GPUs: " + ErrnoText(error)};

  std::string answer;
  while (true) {
    if (cancelled) {
      // Not waited for: a process that is stuck in the driver outlasts even this.
      kill(child, SIGKILL);
      return {.problem = "mtierd is stopping"};
    }
    if (!AwaitFd(input.get(), POLLIN, Clock::now() + kWaitSlice)) continue;
    std::array<char, PIPE_BUF> buffer{};
    const ssize_t count = read(input.get(), buffer.data(), buffer.size());
    if (count <= 0) break;
    answer.append(buffer.data(), count);
  }
  waitpid(child, nullptr, 0);

  if (answer.starts_with(kProbeFailed)) return {.problem = answer.substr(1)};
  if (!answer.starts_with(kProbePassed)) {
    return {.problem = "the CUDA driver crashed or hung as it started. Check nvidia-smi and dmesg"};
  }
  GpuProbe probe;
  for (size_t at = 1; at + kGpuUuidBytes <= answer.size(); at += kGpuUuidBytes) {
    probe.uuids.push_back(answer.substr(at, kGpuUuidBytes));
  }
  return probe;
}

void AnswerGpuProbe() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(kProbeSeconds);
  std::string answer(1, kProbePassed);
  try {
    for (const std::string& uuid : VisibleGpus()) answer += uuid;
  } catch (const Failure& failure) {
    answer = kProbeFailed + std::string(failure.what());
  }
  _exit(write(STDOUT_FILENO, answer.data(), answer.size()) < 0 ? 1 : 0);
}

}  // namespace mtier::daemon
