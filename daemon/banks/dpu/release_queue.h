// What an agent has yet to be told to free. Past its limits the queue drops what it is given: a
// live client also releases for itself, and a dead one's leases end with the grace period.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "daemon/call/monitor.h"
#include "mtier/v1/agent.pb.h"

namespace mtier::daemon {

/// Thread-safe, with one thread taking from it.
class ReleaseQueue {
 public:
  /// A lease `in_doubt` was asked for with no answer. That request may yet be served after its
  /// release, which is therefore sent again a while later.
  void Release(const v1::Holder& holder, uint64_t lease, bool in_doubt);
  void Farewell(const v1::Holder& holder);

  /// Waits for a request to send, which stays in the queue until it is Done. Nothing once closed.
  std::optional<v1::AgentRequest> Next();
  void Done(const v1::AgentRequest& request);
  /// Waits for all that is due to be Done.
  void AwaitEmpty(Deadline deadline);

  void Close();
  /// Whether it is closed, or comes to be by the deadline.
  bool AwaitClose(Deadline deadline);

 private:
  struct Owed {
    v1::Holder holder;
    bool farewell = false;
    std::map<uint64_t, bool> leases;  // whether each is in doubt
  };

  /// Null if the queue is full.
  Owed* Entry(const v1::Holder& holder) REQUIRES(mutex_);
  void Add(const v1::Holder& holder, uint64_t lease, bool in_doubt) REQUIRES(mutex_);

  Monitor mutex_;
  bool closed_ GUARDED_BY(mutex_) = false;
  std::map<std::string, Owed> owed_ GUARDED_BY(mutex_);  // by holder id
  size_t leases_ GUARDED_BY(mutex_) = 0;                 // in all of those
  std::multimap<Deadline, std::pair<v1::Holder, uint64_t>> repeats_ GUARDED_BY(mutex_);
};

}  // namespace mtier::daemon
