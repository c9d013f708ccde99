// An anchor keeps its holder's leases alive by being there, and carries notices and their answers.
#include <sys/eventfd.h>

#include <array>

#include "daemon/agent/roles.h"

namespace mtier::daemon::agent {
namespace {

void Obey(RemoteClientTable& holders, const RemoteClientTable::Connection& link,
          const v1::AgentRequest& request) {
  switch (request.body_case()) {
    case v1::AgentRequest::kRelease:
      return holders.Release(link.holder_id(), request.release());
    case v1::AgentRequest::kFarewell:
      return holders.Dismiss(link.holder_id());
    case v1::AgentRequest::kReport:
      if (const auto tenancy = link.tenancy()) tenancy->Report(request.report());
      return;
    case v1::AgentRequest::BODY_NOT_SET:  // of a later version, and no reason to risk the leases
      return;
    default:
      FailMisplaced(request, "an anchor");
  }
}

}  // namespace

void ServeControlConnection(Context& context, wire::Wire& wire,
                            RemoteClientTable::Connection& link) {
  std::shared_ptr<Tenancy> tenancy;
  std::optional<AgentChannel::Subscriber> notices;
  while (true) {
    if (std::shared_ptr<Tenancy> present = link.tenancy(); present != tenancy) {
      notices.reset();
      tenancy = std::move(present);
      if (tenancy) notices.emplace(tenancy->channel(), link.bell());
    }
    if (std::optional<v1::Notice> notice = notices ? notices->Next() : std::nullopt) {
      v1::AgentReply reply;
      *reply.mutable_notice() = std::move(*notice);
      wire::Send(wire, reply);
    }
    std::array<pollfd, 2> watched = {{{link.socket(), POLLIN}, {link.bell(), POLLIN}}};
    poll(watched.data(), watched.size(), -1);
    eventfd_t rings = 0;
    eventfd_read(link.bell(), &rings);
    if (watched[0].revents != 0) {
      Obey(context.clients, link, wire::Receive<v1::AgentRequest>(wire));
      link.HeardFrom();
    }
  }
}

}  // namespace mtier::daemon::agent
