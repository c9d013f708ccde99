#pragma once

#include <map>
#include <string>

#include "common/mutex.h"
#include "daemon/banks/bank.h"

namespace mtier::daemon {

/// How a bank's clients really reach its agent, where "auto" has offered them UCX: those that are
/// connected, or else the last that was. Thread-safe.
class ClientPaths {
 public:
  struct Summary {
    /// Such as "UCX and TCP".
    std::string transports;
    /// Why a client is on TCP, or "".
    std::string fallback;
  };

  /// `fallback` is why the client is on TCP, or "" if it is on UCX.
  void Note(ClientId client, std::string fallback);
  void Forget(ClientId client);
  Summary Summarize() const;

 private:
  mutable Mutex mutex_;
  std::map<ClientId, std::string> connected_ GUARDED_BY(mutex_);
  std::map<ClientId, std::string> last_gone_ GUARDED_BY(mutex_);  // at most one
};

}  // namespace mtier::daemon
