#pragma once

#include <functional>
#include <memory>

#include "common/fd.h"
#include "common/wire/tls.h"
#include "mtier/v1/agent.pb.h"

namespace mtier::daemon {

/// How long an agent may be silent where it has nothing slow to do. It is then offline, which
/// costs its holders nothing, so this need not follow its grace period.
inline constexpr wire::Timeout kAgentTimeout{2000};

/// One connection to an agent, as a node's daemon. One thread uses it at a time, and any may Break
/// it. It is of no more use once a call has thrown. It ends with a reset, which withdraws a request
/// that the agent has not begun.
class AgentConnection {
 public:
  /// Only makes the socket.
  explicit AgentConnection(const wire::Address& address);

  /// Throws wire::Broken, or Failure if either side refuses the other.
  void Open(const wire::Security& security);

  /// A refusal is a reply like any other. With `meanwhile`, the reply is awaited for as long as
  /// that, which is called often, does not throw. Throws wire::Broken.
  v1::AgentReply Exchange(const v1::AgentRequest& request,
                          const std::function<void()>& meanwhile = {});

  void Break() const;

  int socket() const { return socket_.get(); }
  const wire::Address& address() const { return address_; }
  const v1::AgentWelcome& welcome() const { return welcome_; }

 private:
  wire::Address address_;
  Fd socket_;
  std::unique_ptr<wire::Wire> wire_;  // once open
  v1::AgentWelcome welcome_;
};

}  // namespace mtier::daemon
