// The plug-in's edge, and its list of links. At exit UCX's libraries free their globals under any
// thread that is still using them, their own included, so every link is stopped first.
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <set>

#include "common/wire/ucx_plugin/api.h"
#include "common/wire/ucx_plugin/link.h"
#include "common/wire/ucx_plugin/log.h"

namespace mtier::wire::ucx {
namespace {

struct Registry {
  const pid_t process = getpid();
  std::mutex mutex;
  std::set<Link*> links;
  bool hooked = false;
  bool exiting = false;
};

// Never destroyed, since threads may outlive main.
Registry& registry = *new Registry;

// A forked child shares the parent's sockets and epoll sets, and must leave them alone.
bool InChild() { return getpid() != registry.process; }

void StopAll() {
  if (InChild()) return;
  const QuietLog quiet;
  const std::lock_guard lock(registry.mutex);
  registry.exiting = true;
  for (Link* link : registry.links) link->Stop();
}

template <typename Action>
Error Guarded(const Action& action) noexcept {
  if (InChild()) return "the wire belongs to the process that this one was forked from";
  const QuietLog quiet;
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    thread_local std::array<char, 1024> message;
    std::snprintf(message.data(), message.size(), "%s", error.what());
    return message.data();
  }
}

Error Open(int socket, int64_t timeout_ms, Link** opened) {
  return Guarded([&] {
    const std::lock_guard lock(registry.mutex);
    if (registry.exiting) Fail(Code::kUnavailable, "the process is exiting");
    const Context& context = ContextFor(socket);
    // Only now, so that it runs before the handlers of the drivers that UCX has just loaded.
    if (!registry.hooked) registry.hooked = std::atexit(StopAll) == 0;
    auto link = std::make_unique<Link>(context, socket, Timeout(timeout_ms));
    registry.links.insert(link.get());
    *opened = link.release();
  });
}

void Close(Link* link) {
  Guarded([link] {
    link->Stop();
    const std::lock_guard lock(registry.mutex);
    registry.links.erase(link);
    delete link;
  });
}

Bytes Address(const Link* link) { return {link->address().data(), link->address().size()}; }

bool TakesGpuMemory(const Link* link) { return link->takes_gpu_memory(); }

Error Connect(Link* link, Bytes peer, uint64_t tag) {
  return Guarded([&] { link->Connect({static_cast<const char*>(peer.data), peer.size}, tag); });
}

Error Send(Link* link, const Bytes* parts, size_t count) {
  return Guarded([&] { link->Send({parts, count}); });
}

Error Receive(Link* link, void* data, size_t size) {
  return Guarded([&] { link->Receive(data, size); });
}

Error Await(Link* link, int milliseconds, bool* came) {
  return Guarded([&] { *came = link->Await(Clock::now() + Timeout(milliseconds)); });
}

constexpr Plugin kPlugin = {kPluginVersion, Open, Close,   Address, TakesGpuMemory,
                            Connect,        Send, Receive, Await};

}  // namespace
}  // namespace mtier::wire::ucx

const mtier::wire::ucx::Plugin* mtier_ucx_plugin() {
  static std::once_flag once;
  std::call_once(once, mtier::wire::ucx::DivertLog);
  return &mtier::wire::ucx::kPlugin;
}
