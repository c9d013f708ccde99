// Finds and loads libmtier_ucx.so, and undoes what loading UCX does to a process.
#include "common/wire/ucx.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "common/places.h"
#include "common/text.h"
#include "common/threads.h"
#include "common/wire/rdma.h"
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

using Library = std::unique_ptr<void, int (*)(void*)>;

Library IfLoaded(const char* name) { return {dlopen(name, RTLD_LAZY | RTLD_NOLOAD), dlclose}; }

// Until cuInit has been called, the driver refuses to count the GPUs. Its result is really an enum
// from CUDA's headers, which this build may lack.
__attribute__((no_sanitize("undefined"))) bool CudaHasStarted() {
  const Library driver = IfLoaded("libcuda.so.1");
  if (!driver) return false;
  const auto count = reinterpret_cast<int (*)(int*)>(dlsym(driver.get(), "cuDeviceGetCount"));
  int gpus = 0;
  return count != nullptr && count(&gpus) == 0;
}

const ucx::Plugin& LoadPlugin(UcxNeeds needs) {
  const bool program_has_ucx = IfLoaded("libucs.so.0") != nullptr;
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
  if (!program_has_ucx && !needs.gpu_memory && !CudaHasStarted()) entry()->leave_out_cuda();
  return *entry();
}

// The RDMA ports that this process is able to use.
std::vector<std::string> UsablePorts(UcxNeeds needs) {
  std::vector<std::string> ports = RdmaPorts();
  if (ports.empty() && needs.rdma) Fail(Code::kUnsupported, "this process sees no RDMA device");
  const std::string problem = ports.empty() ? "" : LockLimitProblem();
  if (problem.empty()) return ports;
  if (needs.rdma) throw Failure(Code::kUnsupported, problem);
  if (static std::atomic_flag told; !told.test_and_set()) {
    std::fprintf(stderr, "mtier: UCX goes over TCP: %s\n", problem.c_str());
  }
  return {};
}

// Packages bring the plug-in to machines that have no UCX.
bool UcxIsInstalled() {
  // With RTLD_NOLOAD the loader searches as ever, and leaves an error only if it finds no file.
  return IfLoaded("libucp.so.0") || dlerror() == nullptr;
}

std::unique_ptr<UcxWire> OpenInPlugin(int socket, Timeout timeout, UcxNeeds needs) try {
  const ucx::Options options = {needs, UsablePorts(needs), LongLivedMemory::RegistrationOf};
  // A child has none of UCX's threads, and shares its parent's epoll set. This check comes before
  // the lock that guards `plugin`, which a child may have inherited held.
  static std::atomic<pid_t> loader = 0;
  if (pid_t first = 0; !loader.compare_exchange_strong(first, getpid()) && first != getpid()) {
    Fail(Code::kUnsupported,
         "this process was forked from one that had used it. Start it with spawn or exec");
  }
  const SignalsBlocked blocked;
  static const ucx::Plugin& plugin = LoadPlugin(needs);
  return plugin.open(socket, timeout, options);
} catch (const std::exception& error) {
  Fail(Code::kUnsupported, "cannot use UCX: {}. Or use transport=tcp", error.what());
}

}  // namespace

std::unique_ptr<UcxWire> OpenUcxWire(int socket, Timeout timeout, UcxNeeds needs) {
  std::unique_ptr<UcxWire> wire = OpenInPlugin(socket, timeout, needs);
  // Not kUnsupported, which would be reported as a fall-back.
  if (!wire) Fail(Code::kInternal, "cannot use UCX: the process is exiting");
  return wire;
}

bool HasUcx() { return FindOwnLibrary(kPluginFile) && UcxIsInstalled(); }

}  // namespace mtier::wire
