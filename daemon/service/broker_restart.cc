// The broker's part in a restart: counting again what clients still have.
#include <spdlog/spdlog.h>

#include "common/failure.h"
#include "common/protocol.h"
#include "common/text.h"
#include "daemon/banks/inherited.h"
#include "daemon/service/broker.h"

namespace mtier::daemon {

void Broker::ExpectDeclarations() {
  const Lock lock(mutex_);
  declared_by_ = Clock::now() + kDeclarationWait;
}

void Broker::Declare(ClientId client, const v1::DeclareRequest& request) {
  if (std::max(request.declarations_size(), request.kept_version_ids_size()) > kMaxDeclarations) {
    Fail(Code::kInvalidArgument, "one call may declare {} of each. Make several", kMaxDeclarations);
  }
  const Credentials who = CredentialsOf(client);
  for (const v1::Declaration& declared : request.declarations()) {
    const std::optional<BankId> bank = catalog_.Recognise(declared.bank(), declared.kind());
    const bool usable = bank && catalog_.access().Admits(who, *bank);
    if (!usable || declared.lease_id() == 0 || declared.size_bytes() == 0 ||
        declared.size_bytes() > catalog_.bank(*bank).facts().most_capacity) {
      spdlog::debug("uid {} has {} bytes in bank {}, which are not counted", who.uid,
                    declared.size_bytes(), Quote(declared.bank()));
      continue;
    }
    // An agent counts its own shares.
    if (declared.version_id() != 0 && catalog_.dpu(*bank) != nullptr) continue;
    std::shared_ptr<Segment> segment = InheritSegment(catalog_.bank(*bank), declared.size_bytes());
    const Lock lock(mutex_);
    RequireParticipant(client, "declare leases");
    Count({client, who.uid}, declared, *bank, segment);
  }
  const Lock lock(mutex_);
  roster_.Get(client);  // throws if it has gone
  for (const uint64_t version : request.kept_version_ids()) {
    shares_.Readopt(client, {who.uid, version});
  }
}

void Broker::Count(Tenant tenant, const v1::Declaration& declared, BankId bank,
                   std::shared_ptr<Segment>& segment) {
  const ClientId client = tenant.client;
  const LeaseId lease = declared.lease_id();
  if (ledger_.Find(client, lease) || shares_.FindHold(client, lease) ||
      in_progress_.contains({client, lease}) || ledger_.account(bank).leased > kMaxBytes) {
    return;
  }
  RequireLeaseRoom(client);
  if (declared.version_id() == 0) {
    segments_[ledger_.Lease(tenant, lease, bank, declared.size_bytes())] = std::move(segment);
    return;
  }
  const Shares::VersionId version = {declared.uid(), declared.version_id()};
  std::optional<SegmentId> id = shares_.Find(version);
  if (!id) {
    id = shares_.RestoreNameless(version, tenant.user, bank, declared.size_bytes());
    segments_[*id] = std::move(segment);
  }
  // A hold can be attached again, so it takes the same right.
  const Shares::Terms& terms = shares_.version(*id).terms;
  if ((terms.is_public || terms.key.user == tenant.user) && ledger_.entry(*id).bank == bank &&
      catalog_.access().Admits(roster_.Get(client).identity.credentials, bank,
                               terms.former_groups)) {
    shares_.Hold(client, lease, *id);
  }
}

void Broker::StopAwaitingPublishers() {
  const Lock lock(mutex_);
  Reap(shares_.StopAwaiting());
}

bool Broker::HasHolders() const {
  const Lock lock(mutex_);
  if (Clock::now() < declared_by_) return true;  // they may not have said so yet
  return std::ranges::any_of(roster_.members(), [this](const auto& member) {
    return ledger_.LeaseCount(member.first) + shares_.HoldCount(member.first) > 0;
  });
}

}  // namespace mtier::daemon
