// A daemon's dealings with one agent, for all the banks that name it: who its clients are there,
// the calls made for them, and the releases owed.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "daemon/banks/dpu/agent_watch.h"
#include "daemon/banks/dpu/release_queue.h"

namespace mtier::daemon {

/// Thread-safe. Only Call, Refresh and AwaitReleases wait for the agent.
class AgentClient {
 public:
  /// The process has one for each address, token and `encrypt`.
  static std::shared_ptr<AgentClient> To(const wire::HostPort& where,
                                         const wire::Security& security);

  AgentClient(const wire::HostPort& where, const wire::Security& security)
      : address_(where.Text()), security_(security), watch_(where, security) {}
  ~AgentClient() { Stop(); }

  /// Both may be repeated, by the thread that owns the banks. Nothing is released after Stop.
  void Start();
  void Stop();

  /// As it was configured.
  const std::string& address() const { return address_; }
  bool encrypts() const { return security_.encrypt; }
  AgentWatch& watch() { return watch_; }
  ReleaseQueue& releases() { return releases_; }

  /// Has the watch poll the agent, within a short bound.
  void Refresh(const CallContext& call);

  /// The same for each of a client's calls, until it is forgotten.
  v1::Holder HolderOf(const Identity& client);
  std::string KeyOf(const v1::Holder& holder) const;
  /// The client has gone: all that it has at the agent is to end.
  void ForgetClient(ClientId client);
  /// Waits for the agent, unless it is offline, to have freed what has been released.
  void AwaitReleases(Deadline deadline);

  /// Asks the run of the agent that was `seen`. The request may be sent more than once.
  /// Throws wire::Broken if it is out of reach or has restarted, and Failure if it refuses.
  v1::AgentReply Call(const CallContext& call, const AgentEndpoint& seen,
                      const v1::AgentRequest& request);

 private:
  class CallSlot;

  v1::AgentReply CallOnce(const CallContext& call, const AgentEndpoint& seen,
                          const v1::AgentRequest& request);
  std::unique_ptr<AgentConnection> TakeConnection(const AgentEndpoint& seen);
  /// A thread's work. Freeing may be slow, so it is not left to the watch.
  void SendReleases();

  const std::string address_;
  const wire::Security security_;
  Monitor mutex_;
  size_t calls_ GUARDED_BY(mutex_) = 0;
  std::map<ClientId, v1::Holder> holders_ GUARDED_BY(mutex_);
  std::vector<std::unique_ptr<AgentConnection>> idle_ GUARDED_BY(mutex_);
  ReleaseQueue releases_;
  AgentWatch watch_;
  std::thread releaser_;
};

}  // namespace mtier::daemon
