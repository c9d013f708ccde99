// A daemon's dealings with one agent, for all the banks that name it: who its clients are there,
// the calls made for them, and the releases owed.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "daemon/banks/bank.h"
#include "daemon/banks/dpu/agent_watch.h"
#include "daemon/banks/dpu/release_queue.h"
#include "daemon/banks/dpu/wait.h"

namespace mtier::daemon {

/// Thread-safe. Only Call, Refresh and Flush wait for the agent.
class AgentPeer {
 public:
  /// The process has one link for each address, token and `encrypt`.
  static std::shared_ptr<AgentPeer> To(const wire::HostPort& where, const wire::Security& security);

  AgentPeer(const wire::HostPort& where, const wire::Security& security);
  ~AgentPeer() { Stop(); }

  /// Both may be repeated, by the thread that owns the banks. Nothing is released after Stop.
  void Start();
  void Stop();

  /// As it was configured.
  const std::string& address() const { return address_; }
  bool encrypts() const { return security_.encrypt; }
  AgentWatch& watch() { return watch_; }

  /// Brings the sightings up to date, within a short bound.
  void Refresh(Deadline deadline);

  /// The same for each of a client's calls, until it is dismissed.
  v1::Holder HolderOf(const Lessee& lessee);
  std::string KeyOf(const v1::Holder& holder) const;
  /// The client has gone: all that it has at the agent is to end.
  void Dismiss(uint64_t client);
  /// As for ReleaseQueue.
  void Release(const v1::Holder& holder, uint64_t lease, bool in_doubt);
  /// Waits for the agent, unless it is offline, to have freed what has been released.
  void Flush(Deadline deadline);

  /// Asks the agent as it was `seen`. The request may be sent more than once.
  /// Throws wire::Broken if it is out of reach or has restarted, and Failure if it refuses.
  v1::AgentReply Call(const Contact& seen, const v1::AgentRequest& request, const Wait& wait);

 private:
  class Slot;

  v1::AgentReply CallOnce(const Contact& seen, const v1::AgentRequest& request, const Wait& wait);
  std::unique_ptr<AgentConnection> TakeConnection(const Contact& seen);
  /// A thread's work. Freeing may be slow, so it is not left to the watch.
  void SendReleases();

  const std::string address_;
  const wire::Security security_;
  std::mutex mutex_;
  std::condition_variable call_ended_;
  size_t calls_ = 0;
  std::map<uint64_t, v1::Holder> holders_;  // by client
  std::vector<std::unique_ptr<AgentConnection>> idle_;
  ReleaseQueue releases_;
  AgentWatch watch_;
  std::thread releaser_;
};

}  // namespace mtier::daemon
