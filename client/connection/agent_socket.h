#pragma once

#include <memory>

#include "client/base/fork.h"
#include "common/wire/tcp.h"
#include "common/wire/ucx.h"
#include "mtier/v1/agent.pb.h"
#include "mtier/v1/types.pb.h"

namespace mtier::client {

/// One connection to an agent: for data, or for control. For one thread at a time, but for Break.
class AgentSocket {
 public:
  /// Not connected yet. Throws Failure.
  AgentSocket(const wire::Address& address, wire::Timeout timeout);

  /// Connects and greets. Throws wire::Broken, or Failure if it is refused.
  v1::AgentWelcome Open(const v1::Ticket& ticket, v1::Role role, uint64_t epoch, bool over_ucx);

  /// Once it is open.
  wire::Wire& wire() { return ucx_ ? *ucx_ : *tcp_; }
  int descriptor() const { return socket_.get(); }
  bool over_ucx() const { return ucx_ != nullptr; }

  /// Makes the call that is running, and every later one, throw.
  void Break() const;

 private:
  const wire::Address address_;
  const wire::Timeout timeout_;
  const PrivateFd socket_;
  std::unique_ptr<wire::Wire> tcp_;  // with TLS or without
  std::unique_ptr<wire::UcxWire> ucx_;
};

}  // namespace mtier::client
