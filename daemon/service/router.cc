#include "daemon/service/router.h"

#include <set>

namespace mtier::daemon {
namespace {

constexpr std::chrono::milliseconds kReleaseWait{250};

}  // namespace

Router::Call::Call(Router& router, ClientId client, LeaseId lease, const Wait& wait)
    : router_(router), client_(client), turn_(router.lease_turns_, {client, lease}, wait) {}

Router::Call::~Call() {
  try {
    router_.broker_.IdentityOf(client_);
  } catch (const Failure&) {
    router_.Dismiss(client_);
  }
}

Router::Router(const Catalog& catalog, Broker& broker)
    : catalog_(catalog), broker_(broker), far_(catalog) {}

Router::~Router() {
  for (const BankId bank : catalog_.dpu_banks()) catalog_.dpu(bank)->link().Stop();
}

v1::FindBankResponse Router::FindBank(const std::string& token,
                                      const v1::FindBankRequest& request) const {
  v1::FindBankResponse response = broker_.FindBank(token, request);
  std::vector<BankId> far;
  for (const v1::Bank& bank : response.banks()) {
    if (catalog_.dpu(bank.id()) != nullptr) far.push_back(bank.id());
  }
  if (far.empty()) return response;
  far_.Refresh(far);
  return broker_.FindBank(token, request);
}

void Router::Disconnect(ClientId client) {
  // The first is so that whoever sees the leases end finds the farewell already on its way.
  Dismiss(client);
  broker_.Disconnect(client);
  Dismiss(client);
}

void Router::Dismiss(ClientId client) {
  for (const BankId bank : catalog_.dpu_banks()) catalog_.dpu(bank)->link().Dismiss(client);
  const std::lock_guard lock(mutex_);
  guests_.erase(client);
}

std::optional<Router::Hold> Router::FindHold(ClientId client, LeaseId lease) const {
  const std::lock_guard lock(mutex_);
  const auto guest = guests_.find(client);
  if (guest == guests_.end() || !guest->second.holds.contains(lease)) return std::nullopt;
  return guest->second.holds.at(lease);
}

v1::LeaseResponse Router::Lease(ClientId client, const v1::LeaseRequest& request,
                                const Broker::Cancelled& cancelled) {
  if (catalog_.dpu_banks().empty()) return broker_.Lease(client, request, cancelled);
  const Call call(*this, client, request.lease_id(), {cancelled});
  if (FindHold(client, request.lease_id())) {
    Fail(Code::kInvalidArgument, "lease_id {} is a hold on a share. Choose another",
         request.lease_id());
  }
  return broker_.Lease(client, request, cancelled);
}

void Router::Release(ClientId client, const v1::ReleaseRequest& request) {
  std::set<AgentPeer*> told;
  const auto tell = [&](FarSegment& segment) {
    segment.Release();
    told.insert(&segment.link());
  };
  for (const LeaseId lease : request.lease_ids()) {
    if (!catalog_.dpu_banks().empty()) {
      const auto leased = broker_.Inspect(client, lease).segment;
      if (auto* segment = dynamic_cast<FarSegment*>(leased.get())) tell(*segment);
      const std::lock_guard lock(mutex_);
      if (const auto guest = guests_.find(client); guest != guests_.end()) {
        if (const auto hold = guest->second.holds.extract(lease)) tell(*hold.mapped().segment);
      }
    }
    broker_.Release(client, lease);
  }
  const Deadline deadline = Clock::now() + kReleaseWait;
  for (AgentPeer* link : told) link->Flush(deadline);
}

}  // namespace mtier::daemon
