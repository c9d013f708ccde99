#pragma once

#include <poll.h>

#include <optional>
#include <string>

#include "common/fd.h"
#include "common/text.h"
#include "common/unix_socket.h"
#include "common/wire/frames.h"
#include "common/wire/tls.h"
#include "mtier/v1/agent.pb.h"

namespace mtier::daemon::agent {

/// A connection that has proved its key, and has yet to be told so.
struct IncomingConnection {
  Fd socket;
  std::string address;
  std::optional<wire::TlsSession> tls;
};

/// Whether either side has ended the connection.
inline bool HasEnded(int socket) { return AwaitFd(socket, POLLRDHUP, Clock::now()); }

/// Whether it can no longer carry a reply. After a plain close by the peer, it seems to.
inline bool WasReset(int socket) { return AwaitFd(socket, POLLHUP, Clock::now()); }

/// Ends a connection that another thread is serving, which then lets go of it.
inline void ShutDown(int socket) { shutdown(socket, SHUT_RDWR); }

template <typename Reply = v1::AgentReply>
Reply RefusalOf(const Failure& failure) {
  Reply reply;
  reply.mutable_refusal()->set_code(static_cast<uint32_t>(failure.code()));
  reply.mutable_refusal()->set_message(ValidUtf8(failure.what()));
  return reply;
}

/// Waits for as long as it takes for a request to begin. Throws Broken.
inline v1::AgentRequest NextRequest(wire::Wire& wire, size_t limit = wire::kMaxFrameBytes) {
  while (!wire.Await(Deadline::max())) {
  }
  return wire::Receive<v1::AgentRequest>(wire, limit);
}

}  // namespace mtier::daemon::agent
