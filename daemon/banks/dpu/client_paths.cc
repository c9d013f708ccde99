#include "daemon/banks/dpu/client_paths.h"

#include "common/text.h"

namespace mtier::daemon {

void ClientPaths::Note(ClientId client, std::string fallback) {
  const MutexLock lock(mutex_);
  connected_[client] = std::move(fallback);
}

void ClientPaths::Forget(ClientId client) {
  const MutexLock lock(mutex_);
  if (const auto gone = connected_.extract(client)) last_gone_ = {{client, gone.mapped()}};
}

ClientPaths::Summary ClientPaths::Summarize() const {
  const MutexLock lock(mutex_);
  bool ucx = false;
  std::string fallback;
  for (const auto& [client, why] : connected_.empty() ? last_gone_ : connected_) {
    if (why.empty()) ucx = true;
    if (!why.empty()) fallback = Printable(why);
  }
  if (!fallback.empty()) return {ucx ? "UCX and TCP" : "TCP", fallback};
  return {ucx ? "UCX" : "UCX, which no client has tried yet", ""};
}

}  // namespace mtier::daemon
