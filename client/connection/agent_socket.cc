#include "client/connection/agent_socket.h"

#include "client/base/variables.h"
#include "common/wire/greeting.h"

namespace mtier::client {
namespace {

// Short, so that a network that has come back is found soon. It allows for one lost packet.
constexpr wire::Timeout kConnectTimeout(1500);
// Enough to take the way that tensors take: full packets, registered memory and a rendezvous.
constexpr size_t kTrialBytes = 96 << 10;

}  // namespace

AgentSocket::AgentSocket(const wire::Address& address, Path path, wire::Timeout timeout)
    : address_(address),
      path_(path),
      timeout_(timeout),
      socket_([&] { return wire::NewSocket(address); }) {}

v1::AgentWelcome AgentSocket::Open(const v1::Ticket& ticket, v1::Role role, uint64_t epoch) {
  wire::Connect(socket_.get(), address_, kConnectTimeout);
  wire::KeepAlive(socket_.get(), timeout_);
  v1::AgentHello hello;
  hello.set_role(role);
  hello.set_holder_id(ticket.holder_id());
  hello.set_epoch(epoch);
  if (path_ == Path::kTcp) return Greet(ticket, std::move(hello));
  try {
    return OpenOverUcx(ticket, std::move(hello));
  } catch (const Failure& failure) {
    if (failure.code() != Code::kUnsupported && failure.code() != Code::kUnavailable) throw;
    throw UcxFailure(failure);
  }
}

v1::AgentWelcome AgentSocket::Greet(const v1::Ticket& ticket, v1::AgentHello hello) {
  wire::Greeted greeted = wire::Greet({socket_.get(), timeout_},
                                      {ticket.holder_key(), !ticket.in_clear()}, std::move(hello));
  tcp_ = std::move(greeted.wire);
  return std::move(greeted.welcome);
}

v1::AgentWelcome AgentSocket::OpenOverUcx(const v1::Ticket& ticket, v1::AgentHello hello) {
  const wire::UcxNeeds needs = {.rdma = path_ == Path::kRdma,
                                .gpu_memory = SwitchVariable("MTIER_GPU_DIRECT")};
  ucx_ = wire::OpenUcxWire(socket_.get(), timeout_, needs);
  hello.set_ucx_address(ucx_->address());
  v1::AgentWelcome welcome = Greet(ticket, std::move(hello));
  ucx_->Connect(welcome.ucx_address(), welcome.ucx_tag());
  // UCX connects only when it has something to send. A read of no lease is refused, and so
  // answered.
  v1::AgentRequest trial;
  trial.mutable_read();
  trial.mutable_padding()->resize(kTrialBytes);
  wire::Send(*ucx_, trial);
  wire::Receive<v1::AgentReply>(*ucx_);
  return welcome;
}

void AgentSocket::Break() const { shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace mtier::client
