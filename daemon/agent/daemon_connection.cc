// What a node's daemon asks for its clients. Nothing here belongs to the connection, and its end
// cancels nothing that has begun: the daemon connects again, repeats the call, and finds the work
// done.
#include "daemon/agent/roles.h"

namespace mtier::daemon::agent {
namespace {

Identity IdentityOf(const v1::Holder& holder) {
  return {.pid = holder.pid(),
          .credentials = {.uid = holder.uid()},
          .job = ValidUtf8(Prefix(holder.job(), kMaxJobBytes)),
          .command = ValidUtf8(Prefix(holder.command(), kMaxCommandBytes)),
          .via_agent = true};
}

const std::string& IdOf(const v1::Holder& holder) {
  if (holder.id().size() != kHolderIdBytes) {
    Fail(Code::kInvalidArgument, "the holder's id has {} bytes. Send {}", holder.id().size(),
         kHolderIdBytes);
  }
  return holder.id();
}

class NodeCall {
 public:
  NodeCall(Context& context, const v1::AgentRequest& request, int socket)
      : context_(context), request_(request), holder_(request.holder()), socket_(socket) {}

  v1::AgentReply Answer() {
    v1::AgentReply reply;
    switch (request_.body_case()) {
      case v1::AgentRequest::kFindBank:
        *reply.mutable_find_bank() = FindBank(request_.find_bank());
        break;
      case v1::AgentRequest::kLease:
        RequireServed(service_.catalog()->Find(std::to_string(request_.lease().bank_id())));
        *reply.mutable_lease() = Activate().session().Lease(request_.lease());
        break;
      case v1::AgentRequest::kPublish:
        *reply.mutable_publish()->mutable_share() = Publish(request_.publish());
        break;
      case v1::AgentRequest::kAttach:
        *reply.mutable_attach() = Attach(request_.attach());
        break;
      case v1::AgentRequest::kUnpublish:
        Unpublish(request_.unpublish().name());
        break;
      case v1::AgentRequest::kListShares:
        *reply.mutable_list_shares() = ListShares(request_.list_shares());
        break;
      case v1::AgentRequest::kRelease:
        context_.clients.Release(IdOf(holder_), request_.release());
        break;
      case v1::AgentRequest::kFarewell:
        context_.clients.EndSession(IdOf(holder_));
        break;
      default:
        FailMisplaced(request_, "a daemon");
    }
    return reply;
  }

 private:
  RemoteClientTable::ActiveCall Activate() const {
    return {context_.clients, IdOf(holder_), call_.client};
  }

  bool Serves(BankId bank) const {
    const v1::BankKind kind = service_.catalog()->bank(bank).facts().kind;
    return kind == v1::BANK_KIND_HOST || kind == v1::BANK_KIND_DISK;
  }

  void RequireServed(BankId bank) const {
    if (Serves(bank)) return;
    Fail(Code::kUnsupported,
         "the agent serves only its host and disk banks, and {} is neither. Choose another "
         "remote_bank",
         Quote(service_.catalog()->name(bank)));
  }

  v1::FindBankResponse FindBank(const v1::FindBankRequest& request) const {
    v1::FindBankRequest asked;  // a node's NUMA numbers mean nothing here
    asked.set_bank(request.bank());
    v1::FindBankResponse chain = service_.admin.FindBank(call_.client, asked);
    if (request.bank().empty() && !Serves(chain.banks(0).id())) {
      const auto first =
          service_.catalog()->Choose({}, [this](BankId bank) { return Serves(bank); });
      asked.set_bank(std::to_string(first.value()));
      chain = service_.admin.FindBank(call_.client, asked);
    }
    RequireServed(chain.banks(0).id());
    v1::FindBankResponse served;
    v1::Bank* last = nullptr;
    for (const v1::Bank& bank : chain.banks()) {
      if (!Serves(bank.id())) continue;
      if (last != nullptr) last->set_overflow_bank_id(bank.id());
      last = served.add_banks();
      *last = bank;
      last->clear_overflow_bank_id();
    }
    return served;
  }

  v1::Share Publish(const v1::PublishRequest& request) const {
    const std::shared_ptr<ClientSession> session = context_.clients.Find(IdOf(holder_));
    if (!session) {
      Fail(Code::kNotFound,
           "cannot publish {}: the agent has no lease for this client. It was out of reach for "
           "longer than the grace period, or the agent has restarted. Write the share again",
           Quote(request.name()));
    }
    return session->Publish(request);
  }

  v1::AttachResponse Attach(const v1::AttachRequest& request) {
    return Activate().session().Attach(request, [this](size_t manifest_bytes) {
      // Each connection has a part of the budget, as each client of a node has.
      const CallContext sender{{.id = static_cast<ClientId>(socket_)},
                               [this] { return HasEnded(socket_); }};
      room_.emplace(context_.replies, sender, manifest_bytes, call_.deadline());
    });
  }

  void Unpublish(const std::string& name) const {
    v1::ListSharesRequest named;
    named.set_name(name);
    const v1::ListSharesResponse found = service_.shares.List(call_, named);
    for (const v1::Share& share : found.shares()) RequireServed(share.bank_id());
    service_.shares.Unpublish(call_, name);
  }

  v1::ListSharesResponse ListShares(const v1::ListSharesRequest& request) const {
    v1::ListSharesResponse all = service_.shares.List(call_, request);
    v1::ListSharesResponse served;
    for (v1::Share& share : *all.mutable_shares()) {
      if (Serves(share.bank_id())) *served.add_shares() = std::move(share);
    }
    served.mutable_damaged()->Swap(all.mutable_damaged());  // only disk banks have these
    return served;
  }

  Context& context_;
  const v1::AgentRequest& request_;
  const v1::Holder& holder_;
  int socket_;
  Service& service_ = context_.service;
  const CallContext call_{IdentityOf(holder_)};
  std::optional<MessageBudget::Reservation> room_;  // until the reply has been sent
};

}  // namespace

void ServeDaemonConnection(Context& context, wire::Wire& wire, int socket) {
  while (true) {
    const v1::AgentRequest request = NextRequest(wire, wire::kMaxLargeFrameBytes);
    // It lay here while the agent stood still, and may undo what has been asked since.
    if (WasReset(socket)) throw wire::Broken("it gave up its request");
    // Its bytes follow, so the connection cannot go on.
    if (request.has_write()) FailMisplaced(request, "a daemon");
    NodeCall call(context, request, socket);
    v1::AgentReply reply;
    try {
      reply = call.Answer();
    } catch (const Failure& failure) {
      reply = RefusalOf(failure);
    }
    wire::Send(wire, reply);
  }
}

}  // namespace mtier::daemon::agent
