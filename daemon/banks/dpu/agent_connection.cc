#include "daemon/banks/dpu/agent_connection.h"

#include <cerrno>

#include "common/wire/greeting.h"

namespace mtier::daemon {

AgentConnection::AgentConnection(const wire::Address& address)
    : address_(address), socket_(wire::NewSocket(address)) {
  // After a plain close the kernel goes on sending, and a request that was given up during a cut
  // would be carried out when that heals, after later ones.
  const linger reset{.l_onoff = 1, .l_linger = 0};
  if (setsockopt(socket(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset) != 0) {
    FailErrno(errno, "set up a TCP socket");
  }
}

void AgentConnection::Open(const wire::Security& security) {
  wire::Connect(socket(), address_, kAgentTimeout);
  v1::AgentHello hello;
  hello.set_role(v1::ROLE_DAEMON);
  wire::Greeted greeted = wire::Greet({socket(), kAgentTimeout}, security, std::move(hello));
  welcome_ = std::move(greeted.welcome);
  wire_ = std::move(greeted.wire);
  welcome_.set_grace_ms(std::min(welcome_.grace_ms(), kMaxGraceMs));
  wire::KeepAlive(socket(), wire::TimeoutForGrace(std::chrono::milliseconds(welcome_.grace_ms())));
}

v1::AgentReply AgentConnection::Exchange(const v1::AgentRequest& request,
                                         const std::function<void()>& meanwhile) {
  wire::Send(*wire_, request);
  while (meanwhile && !wire_->Await(Clock::now() + kWaitSlice)) meanwhile();
  return wire::Receive<v1::AgentReply>(*wire_, wire::kMaxLargeFrameBytes);
}

void AgentConnection::Break() const { shutdown(socket(), SHUT_RDWR); }

}  // namespace mtier::daemon
