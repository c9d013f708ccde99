#include "client/connection/agent_socket.h"

#include "common/wire/greeting.h"

namespace mtier::client {
namespace {

// Short, so that a network that has come back is found soon. It allows for one lost packet.
constexpr wire::Timeout kConnectTimeout(1500);

}  // namespace

AgentSocket::AgentSocket(const wire::Address& address, wire::Timeout timeout)
    : address_(address), timeout_(timeout), socket_([&] { return wire::NewSocket(address); }) {}

v1::AgentWelcome AgentSocket::Open(const v1::Ticket& ticket, v1::Role role, uint64_t epoch,
                                   bool over_ucx) {
  wire::Connect(socket_.get(), address_, kConnectTimeout);
  wire::KeepAlive(socket_.get(), timeout_);
  v1::AgentHello hello;
  hello.set_role(role);
  hello.set_holder_id(ticket.holder_id());
  hello.set_epoch(epoch);
  if (over_ucx) {
    ucx_ = wire::OpenUcxWire(socket_.get(), timeout_);
    hello.set_ucx_address(ucx_->address());
  }
  wire::Greeted greeted = wire::Greet({socket_.get(), timeout_},
                                      {ticket.holder_key(), !ticket.in_clear()}, std::move(hello));
  tcp_ = std::move(greeted.wire);
  if (over_ucx) ucx_->Connect(greeted.welcome.ucx_address(), greeted.welcome.ucx_tag());
  return std::move(greeted.welcome);
}

void AgentSocket::Break() const { shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace mtier::client
