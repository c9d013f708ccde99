// All that this client has from the daemon, written down so that a new run of it can be told.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "client/connection/daemon_link.h"

namespace mtier::client {

/// Thread-safe. Its lock is never held during a call to the daemon.
class Holdings {
 public:
  /// Unique over all links, so that a declared lease keeps its id.
  uint64_t NewLeaseId() { return ++last_lease_; }

  /// A lease or a hold that `link` has granted.
  void Add(v1::Declaration declaration, const std::shared_ptr<DaemonLink>& link);
  /// Forgets it, and tells the daemon that counts it, if that lives.
  void Release(uint64_t lease);
  /// It is never to be declared: its memory ends with the daemon, or it is being published.
  void NeverDeclare(uint64_t lease);

  /// This client keeps a transient share alive, as `link` knows.
  void Keep(const std::string& name, uint64_t version_id, const std::shared_ptr<DaemonLink>& link);
  void StopKeeping(const std::string& name);

  /// Whether a new daemon would have to be told of anything.
  bool empty() const;
  /// Tells `link` all that it has not been told. Throws Failure, and the rest is then still untold.
  void Declare(const std::shared_ptr<DaemonLink>& link);

 private:
  struct Held {
    v1::Declaration declaration;
    std::weak_ptr<DaemonLink> counted_by;
    /// Differs while a declaration may or may not have arrived.
    std::weak_ptr<DaemonLink> told;
    bool never_declared = false;
  };

  struct Kept {
    uint64_t version_id = 0;
    std::weak_ptr<DaemonLink> counted_by;
  };

  v1::DeclareRequest NextRequest(const std::shared_ptr<DaemonLink>& link);
  void RecordDeclared(const v1::DeclareRequest& request, const std::shared_ptr<DaemonLink>& link,
                      bool counted);

  std::atomic<uint64_t> last_lease_ = 0;
  mutable std::mutex mutex_;
  std::map<uint64_t, Held> held_;
  std::map<std::string, Kept> kept_;
};

}  // namespace mtier::client
