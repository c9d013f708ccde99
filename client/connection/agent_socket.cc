#include "client/connection/agent_socket.h"

#include "common/wire/greeting.h"

namespace mtier::client {
namespace {

// Short, so that a network that has come back is found soon. It allows for one lost packet.
constexpr wire::Timeout kConnectPatience(1500);

PrivateFd NewPrivateSocket(const wire::Address& address) {
  const NoFork no_fork;
  return {no_fork, wire::NewSocket(address)};
}

}  // namespace

AgentSocket::AgentSocket(const wire::Address& address, wire::Timeout patience)
    : address_(address), patience_(patience), socket_(NewPrivateSocket(address)) {}

v1::AgentWelcome AgentSocket::Open(const v1::Ticket& ticket, v1::Role role, uint64_t epoch,
                                   bool over_ucx) {
  wire::Connect(socket_.get(), address_, kConnectPatience);
  wire::KeepAlive(socket_.get(), patience_);
  v1::AgentHello hello;
  hello.set_role(role);
  hello.set_holder_id(ticket.holder_id());
  hello.set_epoch(epoch);
  if (over_ucx) {
    ucx_ = wire::OpenUcxWire(socket_.get(), patience_);
    hello.set_ucx_address(ucx_->address());
  }
  wire::Greeted greeted = wire::Greet({socket_.get(), patience_},
                                      {ticket.holder_key(), !ticket.in_clear()}, std::move(hello));
  tcp_ = std::move(greeted.wire);
  if (over_ucx) ucx_->Connect(greeted.welcome.ucx_address(), greeted.welcome.ucx_tag());
  return std::move(greeted.welcome);
}

void AgentSocket::Break() const { shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace mtier::client
