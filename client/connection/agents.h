#pragma once

#include "client/connection/agent_link.h"
#include "client/segments/store.h"

namespace mtier::client {

/// The agents that this client has been given tickets for. Thread-safe. It outlives its stores.
class Agents {
 public:
  explicit Agents(Arena& arena) : arena_(arena) {}

  /// The segment that a ticket from this dpu bank names. Throws Failure.
  std::unique_ptr<Store> OpenStore(const v1::Ticket& ticket, const std::string& bank);

  /// Adds the way taken to each bank whose transport is "auto".
  void ReportPaths(v1::Report& report);

  /// The arena is not used afterwards.
  void Stop();

 private:
  std::shared_ptr<AgentLink> LinkFor(const v1::Ticket& ticket, const std::string& bank);

  Arena& arena_;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<AgentLink>> links_;  // by holder and address
};

}  // namespace mtier::client
