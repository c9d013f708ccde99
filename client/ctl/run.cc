// mtierctl run and fit: a command, with a daemon.
#include <cstdlib>
#include <filesystem>

#include "client/ctl/job_daemon.h"
#include "client/ctl/private_daemon.h"
#include "client/ctl/process.h"
#include "client/ctl/verbs.h"
#include "common/failure.h"
#include "common/places.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

// Python runs the first sitecustomize.py on its path as it starts.
void AddStartupHook() {
  const auto hook = FindOwnLibrary("mtier/sitecustomize.py");
  if (!hook) Fail(Code::kNotFound, "cannot find lib/mtier/sitecustomize.py. Install mtier again");
  std::string path = hook->parent_path();
  if (path.find(':') != std::string::npos) {
    Fail(Code::kUnsupported, "PYTHONPATH cannot hold {}. Install mtier in a path with no colon",
         Quote(path));
  }
  if (const std::string before = Environment("PYTHONPATH"); !before.empty()) path += ":" + before;
  setenv("PYTHONPATH", path.c_str(), 1);
}

}  // namespace

int RunWithDaemon(const Arguments& args) {
  PrivateDaemon daemon;
  setenv("MTIER_SOCKET", daemon.Start(args).c_str(), 1);
  return RunForwardingSignals(args.command);
}

int RunFitted(const Arguments& args) {
  AddStartupHook();
  setenv("MTIER_FIT", args.memory.c_str(), 1);
  std::optional<JobDaemon> daemon;
  if (!args.socket.empty() || !Environment("MTIER_SOCKET").empty()) {
    Connect(args.socket, MTIER_OBSERVER);  // so that a dead one fails before the command starts
    setenv("MTIER_SOCKET", SocketPaths(args.socket).front().c_str(), 1);
  } else if (!DaemonAnswers("")) {
    setenv("MTIER_SOCKET", daemon.emplace().Join().c_str(), 1);
  }
  return RunForwardingSignals(args.command);
}

}  // namespace mtier::ctl
