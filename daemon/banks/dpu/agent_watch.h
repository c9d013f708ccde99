// Knows whether an agent answers, and how its banks stand. A thread holds one connection and sleeps
// on it. It visits the agent when prompted, or when the connection ends: it dials if need be, and
// asks for the figures, which an agent always gives at once. Everyone else waits on that thread for
// a bounded time, and so never on a name server or a silent agent.
#pragma once

#include <condition_variable>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "daemon/banks/dpu/agent_connection.h"

namespace mtier::daemon {

/// One start of an agent, and where it answered.
struct Contact {
  wire::Address address;
  v1::AgentWelcome welcome;
};

/// One of an agent's banks, as the last visit left it. The contact and the chain are from when it
/// was last ready, and empty if it never was.
struct Sighting : Contact {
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
 public:
  /// Enough for a visit to find that the agent is silent.
  static constexpr auto kVisitWait = kAgentPatience + std::chrono::milliseconds(500);

  AgentWatch(wire::HostPort where, wire::Security security);
  ~AgentWatch() { Stop(); }

  /// Adds a bank to ask about: a name, a number, or "" for the agent's default.
  void Follow(const std::string& remote_bank);
  Sighting Look(const std::string& remote_bank) const;
  /// Nothing while the agent is offline.
  std::optional<Contact> contact() const;
  /// Waits for there to be one, or for Stop.
  std::optional<Contact> AwaitContact() const;

  /// Both may be repeated. Nothing is sent before the one or after the other.
  void Start();
  void Stop();

  /// Asks for a visit, and returns its number.
  uint64_t Prompt();
  /// Waits for that visit, but not for an agent that has been silent: that is being dialled anyway.
  void Await(uint64_t visit, Deadline deadline) const;
  /// Waits for a silent agent to speak.
  void AwaitSound(Deadline deadline) const;

 private:
  struct Followed {
    Sighting sighting;
    std::optional<Deadline> lost_at;
    /// The kind of the problem last logged. Its words may change with each dial.
    std::optional<Code> logged;
  };
  struct News {
    bool good = false;
    std::string text;
  };
  /// For each bank followed, the reply to a find_bank.
  using Survey = std::map<std::string, v1::AgentReply>;

  void Run();
  /// Both throw Failure.
  Survey Visit(bool was_online);
  void Dial();
  std::vector<wire::Address> Resolve();
  void SetConnection(std::unique_ptr<AgentConnection> connection);
  void Sleep(std::optional<Deadline> until) const;

  // Entered with the lock held. The log may block, so it is left to the caller.
  std::optional<News> Record(const std::string& remote_bank, const v1::AgentReply& reply);
  std::optional<News> RecordProblem(const std::string& remote_bank, const Failure& problem);

  const wire::HostPort where_;
  const wire::Security security_;
  const Fd wake_;

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::map<std::string, Followed> followed_;
  std::optional<Contact> contact_;
  uint64_t prompted_ = 0;
  uint64_t visited_ = 0;
  bool silent_ = false;
  bool running_ = false;
  /// Only the thread changes or uses it, but for Stop breaking it.
  std::unique_ptr<AgentConnection> connection_;

  std::future<std::vector<wire::Address>> lookup_;
  std::thread thread_;
};

}  // namespace mtier::daemon
