#pragma once

#include <memory>

#include "client/base/fork.h"
#include "common/wire/tcp.h"
#include "common/wire/ucx.h"
#include "mtier/v1/agent.pb.h"
#include "mtier/v1/types.pb.h"

namespace mtier::client {

/// What carries a connection. UCX uses RDMA where it can, and for kRdma nothing else.
enum class Path { kTcp, kUcx, kRdma };

/// TCP may do, but UCX cannot be used, or with kUnavailable does not get through.
class UcxFailure : public Failure {
 public:
  explicit UcxFailure(const Failure& failure) : Failure(failure) {}
};

/// One connection to an agent: for data, or for control. For one thread at a time, but for Break.
class AgentSocket {
 public:
  /// Not connected yet. Throws Failure.
  AgentSocket(const wire::Address& address, Path path, wire::Timeout timeout);

  /// Connects and greets. Throws wire::Broken, UcxFailure, or Failure if it is refused.
  v1::AgentWelcome Open(const v1::Ticket& ticket, v1::Role role, uint64_t epoch);

  /// Once it is open.
  wire::Wire& wire() { return ucx_ ? *ucx_ : *tcp_; }
  int descriptor() const { return socket_.get(); }
  Path path() const { return path_; }

  /// Makes the call that is running, and every later one, throw.
  void Break() const;

 private:
  v1::AgentWelcome Greet(const v1::Ticket& ticket, v1::AgentHello hello);
  v1::AgentWelcome OpenOverUcx(const v1::Ticket& ticket, v1::AgentHello hello);

  const wire::Address address_;
  const Path path_;
  const wire::Timeout timeout_;
  const PrivateFd socket_;
  std::unique_ptr<wire::Wire> tcp_;  // with TLS or without
  std::unique_ptr<wire::UcxWire> ucx_;
};

}  // namespace mtier::client
