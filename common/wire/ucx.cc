// Finds and loads libmtier_ucx.so, and undoes what loading UCX does to a process.
#include "common/wire/ucx.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>

#include "common/places.h"
#include "common/text.h"
#include "common/threads.h"
#include "common/wire/ucx_plugin/api.h"

namespace mtier::wire {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPluginFile = "libmtier_ucx.so";

bool InUcx(const struct sigaction& action) {
  Dl_info found{};
  return dladdr(reinterpret_cast<void*>(action.sa_handler), &found) != 0 &&
         std::string_view(found.dli_fname).find("libucs") != std::string_view::npos;
}

bool UserWantsUcxToHandle(int signal) {
  const bool fault = signal == SIGSEGV || signal == SIGBUS || signal == SIGFPE || signal == SIGILL;
  return std::getenv(fault ? "UCX_HANDLE_ERRORS" : "UCX_DEBUG_SIGNO") != nullptr;
}

// libucs takes SIGHUP and the faults as it loads. Only the environment could stop it, and that
// cannot be changed safely while other threads run.
void* LoadKeepingSignals(const fs::path& path) {
  std::array<struct sigaction, NSIG> before{};
  for (int signal = 1; signal < NSIG; ++signal) sigaction(signal, nullptr, &before[signal]);
  stack_t stack{};
  sigaltstack(nullptr, &stack);

  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (library == nullptr) Fail(Code::kUnsupported, "{}. Install UCX", Printable(dlerror()));

  sigaltstack(&stack, nullptr);
  for (int signal = 1; signal < NSIG; ++signal) {
    struct sigaction now {};
    if (sigaction(signal, nullptr, &now) == 0 && InUcx(now) && !UserWantsUcxToHandle(signal)) {
      sigaction(signal, &before[signal], nullptr);
    }
  }
  return library;
}

const ucx::Plugin& LoadPlugin() {
  const std::optional<fs::path> path = FindOwnLibrary(kPluginFile);
  if (!path) {
    Fail(Code::kUnsupported, "the plug-in {} is not installed. Build mtier where UCX's headers are",
         kPluginFile);
  }
  const auto entry = reinterpret_cast<decltype(&mtier_ucx_plugin)>(
      dlsym(LoadKeepingSignals(*path), "mtier_ucx_plugin"));
  const std::string_view version = entry != nullptr ? entry()->version : "none";
  if (version != ucx::kPluginVersion) {
    Fail(Code::kUnsupported, "{} is of version {}, not {}. Install it from the same build",
         Printable(path->string()), Printable(version), ucx::kPluginVersion);
  }
  return *entry();
}

// Packages bring the plug-in to machines that have no UCX.
bool UcxIsInstalled() {
  // With RTLD_NOLOAD the loader searches as ever, and leaves an error only if it finds no file.
  void* loaded = dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD);
  if (loaded == nullptr) return dlerror() == nullptr;
  dlclose(loaded);
  return true;
}

}  // namespace

std::unique_ptr<UcxWire> OpenUcxWire(int socket, Timeout timeout) try {
  // A child has none of UCX's threads, and shares its parent's epoll set. This check comes before
  // the lock that guards `plugin`, which a child may have inherited held.
  static std::atomic<pid_t> loader = 0;
  if (pid_t first = 0; !loader.compare_exchange_strong(first, getpid()) && first != getpid()) {
    Fail(Code::kUnsupported,
         "this process was forked from one that had used it. Start it with spawn or exec");
  }
  const SignalsBlocked blocked;
  static const ucx::Plugin& plugin = LoadPlugin();
  return plugin.open(socket, timeout);
} catch (const std::exception& error) {
  Fail(Code::kUnsupported, "cannot use UCX: {}. Or use transport=tcp", error.what());
}

bool HasUcx() { return FindOwnLibrary(kPluginFile) && UcxIsInstalled(); }

bool HasRdma() {
  std::error_code error;
  return !fs::is_empty("/sys/class/infiniband", error) && !error;
}

}  // namespace mtier::wire
