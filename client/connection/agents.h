#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>

#include "client/connection/agent_link.h"
#include "client/segments/store.h"

namespace mtier::client {

/// The agents that this client has been given tickets for. Thread-safe. It outlives its stores.
class Agents {
 public:
  explicit Agents(AgentLink::Handlers handlers) : handlers_(std::move(handlers)) {}

  /// The segment that a ticket from this dpu bank names. Throws Failure.
  std::unique_ptr<Store> Redeem(const v1::Ticket& ticket, const std::string& bank);

  /// Calls no handler afterwards.
  void Silence();

 private:
  std::shared_ptr<AgentLink> LinkFor(const v1::Ticket& ticket, const std::string& bank);

  std::shared_mutex handling_;
  AgentLink::Handlers handlers_;

  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<AgentLink>> links_;  // by holder and address
};

}  // namespace mtier::client
