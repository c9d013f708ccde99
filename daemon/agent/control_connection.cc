// A control connection keeps its client's leases alive, and carries notices and their answers.
#include <sys/eventfd.h>

#include <array>

#include "daemon/agent/roles.h"

namespace mtier::daemon::agent {
namespace {

void HandleControlRequest(RemoteClientTable& clients,
                          const RemoteClientTable::Connection& connection,
                          const v1::AgentRequest& request) {
  switch (request.body_case()) {
    case v1::AgentRequest::kRelease:
      return clients.Release(connection.client_id(), request.release());
    case v1::AgentRequest::kFarewell:
      return clients.EndSession(connection.client_id());
    case v1::AgentRequest::kReport:
      if (const auto session = connection.session()) session->Report(request.report());
      return;
    case v1::AgentRequest::BODY_NOT_SET:  // of a later version, and no reason to risk the leases
      return;
    default:
      FailMisplaced(request, "a control connection");
  }
}

}  // namespace

void ServeControlConnection(Context& context, wire::Wire& wire,
                            RemoteClientTable::Connection& connection) {
  std::shared_ptr<ClientSession> session;
  std::optional<AgentChannel::Subscriber> notices;
  while (true) {
    if (std::shared_ptr<ClientSession> present = connection.session(); present != session) {
      notices.reset();
      session = std::move(present);
      if (session) notices.emplace(session->channel(), connection.wakeup_fd());
    }
    if (std::optional<v1::Notice> notice = notices ? notices->Next() : std::nullopt) {
      v1::AgentReply reply;
      *reply.mutable_notice() = std::move(*notice);
      wire::Send(wire, reply);
    }
    std::array<pollfd, 2> watched = {
        {{connection.socket(), POLLIN}, {connection.wakeup_fd(), POLLIN}}};
    poll(watched.data(), watched.size(), -1);
    eventfd_t count = 0;
    eventfd_read(connection.wakeup_fd(), &count);
    if (watched[0].revents != 0) {
      HandleControlRequest(context.clients, connection, wire::Receive<v1::AgentRequest>(wire));
      connection.MarkActive();
    }
  }
}

}  // namespace mtier::daemon::agent
