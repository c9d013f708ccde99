#include "common/wire/ucx_loader.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <string_view>

#include "common/failure.h"
#include "common/places.h"
#include "common/text.h"

namespace mtier::wire::ucx {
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

const Plugin& Load(const fs::path& path) {
  const auto entry = reinterpret_cast<decltype(&mtier_ucx_plugin)>(
      dlsym(LoadKeepingSignals(path), "mtier_ucx_plugin"));
  const std::string_view version = entry != nullptr ? entry()->version : "none";
  if (version != kPluginVersion) {
    Fail(Code::kUnsupported, "{} is of version {}, not {}. Install it from the same build",
         Printable(path.string()), Printable(version), kPluginVersion);
  }
  return *entry();
}

}  // namespace

std::optional<fs::path> FindPlugin() { return FindOwnLibrary(kPluginFile); }

bool UcxIsInstalled() {
  // With RTLD_NOLOAD the loader searches as ever, and leaves an error only if it finds no file.
  void* loaded = dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD);
  if (loaded == nullptr) return dlerror() == nullptr;
  dlclose(loaded);
  return true;
}

const Plugin& LoadPlugin() {
  const std::optional<fs::path> path = FindPlugin();
  if (!path) {
    Fail(Code::kUnsupported, "the plug-in {} is not installed. Build mtier where UCX's headers are",
         kPluginFile);
  }
  // Before the lock that guards `plugin`, which a child may have inherited held.
  static std::atomic<pid_t> loader = 0;
  if (pid_t first = 0; !loader.compare_exchange_strong(first, getpid()) && first != getpid()) {
    Fail(Code::kUnsupported,
         "this process was forked from one that had used it. Start it with spawn or exec");
  }
  static const Plugin& plugin = Load(*path);
  return plugin;
}

}  // namespace mtier::wire::ucx
