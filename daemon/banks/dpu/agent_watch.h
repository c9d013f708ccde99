// Knows whether an agent answers, and how its banks stand. A thread holds one connection and sleeps
// on it. It polls the agent when asked to, or when the connection ends: it dials if need be, and
// asks for the figures, which an agent always gives at once. Everyone else waits on that thread for
// a bounded time, and so never on a name server or a silent agent.
#pragma once

#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "daemon/banks/dpu/agent_connection.h"
#include "daemon/call/monitor.h"

namespace mtier::daemon {

/// One run of an agent, and where it answered.
struct AgentEndpoint {
  wire::Address address;
  v1::AgentWelcome welcome;
};

/// One of an agent's banks, as the last poll left it. The endpoint and the chain are from when it
/// was last ready, and empty if it never was.
struct RemoteBankStatus : AgentEndpoint {
  /// Why it is offline, or "".
  std::string problem = "not reached yet";
  /// Whether it is ready, or was so less than the grace period ago.
  bool within_grace = false;
  /// The bank, then those that it overflows to.
  std::vector<v1::Bank> chain;

  bool ready() const { return problem.empty(); }
};

/// Thread-safe.
class AgentWatch {
  struct Followed;

 public:
  /// A bank is polled for as long as one of these lives.
  using Subscription = std::shared_ptr<const Followed>;

  AgentWatch(wire::HostPort where, wire::Security security);
  ~AgentWatch() { Stop(); }

  /// `remote_bank` is a name, a number, or "" for the agent's default.
  Subscription Follow(const std::string& remote_bank);
  RemoteBankStatus Status(const std::string& remote_bank) const;
  /// Nothing while the agent is offline at the deadline, or once stopped.
  std::optional<AgentEndpoint> Endpoint(Deadline deadline = {}) const;

  /// Both may be repeated. Nothing is sent before the one or after the other.
  void Start();
  void Stop();

  void RequestPoll();
  /// Waits for the polls that have been requested, until enough time has passed since `began` to
  /// find the agent silent. It does not wait for one that has been silent: that is dialled anyway.
  void AwaitPoll(Deadline began) const;
  void AwaitEndOfSilence(Deadline deadline) const;

 private:
  struct Followed {
    RemoteBankStatus status;
    std::optional<Deadline> lost_at;
    /// The kind of the problem last logged. Its words may change with each dial.
    std::optional<Code> logged;
  };
  /// For each bank followed, the reply to a find_bank.
  using Replies = std::map<std::string, v1::AgentReply>;

  void Run();
  /// These three throw Failure.
  void Poll(Replies& replies);
  void Dial();
  std::vector<wire::Address> Resolve();
  void SetConnection(std::unique_ptr<AgentConnection> connection) EXCLUDES(mutex_);
  /// `problem` is why the poll failed, if it did. Returns whether the outcome is worth logging.
  bool Record(Followed& followed, const v1::AgentReply& reply, std::optional<Failure> problem)
      REQUIRES(mutex_);

  const wire::HostPort where_;
  const wire::Security security_;
  const Fd wake_;

  mutable Monitor mutex_;
  std::map<std::string, std::weak_ptr<Followed>> followed_ GUARDED_BY(mutex_);
  std::optional<AgentEndpoint> endpoint_ GUARDED_BY(mutex_);
  uint64_t polls_requested_ GUARDED_BY(mutex_) = 0;
  uint64_t polls_done_ GUARDED_BY(mutex_) = 0;
  bool silent_ GUARDED_BY(mutex_) = false;
  bool running_ GUARDED_BY(mutex_) = false;
  /// Only the thread uses it. It changes it under the lock, so that Stop may break it.
  std::unique_ptr<AgentConnection> connection_;

  std::future<std::vector<wire::Address>> lookup_;
  std::thread thread_;
};

}  // namespace mtier::daemon
