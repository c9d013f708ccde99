// Asks the CUDA driver how it behaves, and prints one `name = answer` line for each question.
// Names that start with `info.` vary by machine; the rest should be the same on the fake and on any
// real GPU. Each group runs in a child, so a permanent error, a crash or a hang is only an answer.
// It uses the first visible GPU, and a few MiB beyond the cost of a context.
//
//   cuda_conformance [GROUP...]
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <iterator>
#include <string>
#include <string_view>
#include <vector>

#include "tests/conformance/driver.h"
#include "tests/conformance/groups.h"
#include "tests/conformance/support.h"

namespace conformance {
namespace {

// Initializing a real driver can take seconds, and some groups do it twice.
constexpr unsigned kSecondsPerGroup = 45;

struct Group {
  std::string_view name;
  void (*ask)();
};

constexpr Group kGroups[] = {
    {"loader", AskLoader},
    {"device", AskDevice},
    {"context", AskContext},
    {"fork", AskFork},
    {"vmm", AskVmm},
    {"fd", AskFdSharing},
    {"fabric", AskFabricSharing},
    {"ipc", AskIpcSharing},
    {"host", AskHostMemory},
    {"batch", AskBatch},
    {"stream", AskStreams},
    {"capture", AskCapture},
    // Last, since a driver may answer these by faulting the context, which it logs as Xid 31.
    {"no_access", AskCopyWithoutAccess},
    {"read_only", AskCopyToReadOnly},
};

// Returns whether the group reached its end.
bool Run(const Group& group) {
  const std::string name = std::string(group.name) + ".finished";
  const pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(kSecondsPerGroup);
    try {
      LoadDriver();
      group.ask();
    } catch (const std::exception& error) {
      Answer(name, std::string("no: ") + error.what());
      std::_Exit(1);
    }
    Answer(name, "yes");
    std::_Exit(0);
  }
  int status = 0;
  if (child < 0 || waitpid(child, &status, 0) != child) {
    Answer(name, "no: could not start a process");
    return false;
  }
  if (WIFSIGNALED(status)) {
    const int signal = WTERMSIG(status);
    Answer(name, signal == SIGALRM ? "no: timed out" : "no: signal " + std::to_string(signal));
  }
  return status == 0;
}

}  // namespace
}  // namespace conformance

int main(int argc, char** argv) {
  using conformance::Group;
  using conformance::kGroups;
  std::vector<Group> chosen;
  for (int i = 1; i < argc; ++i) {
    const auto* found = std::find_if(std::begin(kGroups), std::end(kGroups),
                                     [&](const Group& group) { return group.name == argv[i]; });
    if (found == std::end(kGroups)) {
      std::string names;
      for (const Group& group : kGroups) names.append(" ").append(group.name);
      std::fprintf(stderr, "no group is named \"%s\". Name none, or some of:%s\n", argv[i],
                   names.c_str());
      return 2;
    }
    chosen.push_back(*found);
  }
  if (chosen.empty()) chosen.assign(std::begin(kGroups), std::end(kGroups));
  bool finished = true;
  for (const Group& group : chosen) finished &= conformance::Run(group);
  return finished ? 0 : 1;
}
