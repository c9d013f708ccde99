// The broker's shares: sealing and naming a lease, and letting readers hold it.
#include <spdlog/spdlog.h>

#include "common/failure.h"
#include "common/random.h"
#include "common/text.h"
#include "daemon/service/broker.h"
#include "daemon/service/delivery.h"
#include "daemon/service/share_lookup.h"

namespace mtier::daemon {
namespace {

// Versions follow the clock, so that they rise even across a restart that keeps no share. In
// microseconds they fit the 53 bits that a JSON reader keeps.
uint64_t MicrosecondsSince1970() {
  const auto elapsed = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::microseconds>(elapsed).count();
}

}  // namespace

uint64_t Broker::AdvanceVersion(uint64_t seen) {
  const Lock lock(mutex_);
  return last_version_ = std::max({last_version_, seen, MicrosecondsSince1970()});
}

v1::Share Broker::Publish(ClientId client, const v1::PublishRequest& request,
                          const Cancelled& cancelled) {
  CheckPublication(request.name(), request.manifest().size());
  const UserId user = CredentialsOf(client).uid;
  const uint64_t version_id = request.version_id() != 0 ? request.version_id() : RandomId();
  Shares::Terms terms{.key = {user, request.name()},
                      .manifest = std::make_shared<std::string>(request.manifest()),
                      .is_public = request.is_public(),
                      .transient = request.transient(),
                      .id = {user, version_id}};
  const LeaseId lease = request.lease_id();
  const Patience patience{cancelled, Clock::now() + kLeaseWait};
  Versions earlier;
  Lock lock(mutex_);
  RequireParticipant(client, "publish");
  const Turn turn(*this, lock, client, lease, patience);
  // The loser of a race learns of it before sealing, and so keeps a lease that it can write.
  AwaitName(lock, terms.key, patience);
  const std::optional<SegmentId> id = ledger_.Find(client, lease);
  if (!id) {
    // A retry of a call whose reply was lost.
    const std::optional<SegmentId> named = shares_.Find(terms.key);
    if (named && shares_.version(*named).origin == std::pair(client, lease)) {
      return DescribeShare(*named);
    }
    Fail(Code::kInvalidArgument, "cannot publish {}: this client has no lease {}. Lease it first",
         Quote(request.name()), lease);
  }
  if (const Stored* damaged = FindDamaged(terms.key); damaged != nullptr && !request.replace()) {
    Fail(Code::kAlreadyExists,
         "share {} already exists, though it cannot be read ({}). Publish with replace, or remove "
         "it",
         Quote(request.name()), damaged->share.damage);
  }
  const std::shared_ptr<Segment> segment = segments_.at(*id);
  earlier = VersionsOf(terms.key);
  terms.version = last_version_ =
      std::max({last_version_, request.newer_than(), MicrosecondsSince1970()}) + 1;
  shares_.Claim(terms, request.replace());
  try {
    lock.unlock();
    segment->Seal();
    for (const auto& version : earlier) version->Pin();
    lock.lock();
    if (ledger_.Find(client, lease) != id) {
      Fail(Code::kUnavailable, "the lease was given up while it was being published");
    }
    Store(lock, terms, client, lease);
  } catch (...) {
    if (!lock) lock.lock();
    shares_.Abandon(terms.key);
    throw;
  }
  const std::string problem = Unstore(lock, terms.key, earlier);
  Reap(shares_.Commit(terms.key, *id, client, lease));
  RecordGroups(*id);  // a reload may have come meanwhile
  v1::Share share = DescribeShare(*id);
  if (!roster_.members().contains(client)) Reap(shares_.Disconnect(client));
  if (!problem.empty()) {
    Fail(Code::kDataLoss,
         "share {} is published, but its earlier version may come back after a restart: {}",
         Quote(request.name()), problem);
  }
  return share;
}

void Broker::AwaitName(Lock& lock, const ShareKey& key, const Patience& patience) {
  while (shares_.Claimed(key) && Clock::now() < patience.deadline) Pause(lock, patience);
  if (shares_.Claimed(key)) {
    Fail(Code::kUnavailable, "others are publishing or removing {}. Try again", Quote(key.name));
  }
}

Broker::Attachment Broker::Attach(ClientId client, const v1::AttachRequest& request,
                                  const Cancelled& cancelled,
                                  const std::function<void(size_t)>& make_room) {
  const Delivery delivery(request);
  const UserId caller = CredentialsOf(client).uid;
  const ShareKey key = MustResolve(request.name(), caller);
  Lock lock(mutex_);
  RequireParticipant(client, "attach");
  const Turn turn(*this, lock, client, request.lease_id(), {cancelled, Clock::now() + kLeaseWait});
  const std::shared_ptr<const Fd> socket = roster_.Get(client).socket;
  const std::optional<SegmentId> earlier = shares_.FindHold(client, request.lease_id());
  if (earlier && shares_.version(*earlier).terms.key != key) {
    Fail(Code::kInvalidArgument, "lease_id {} is a hold on another share. Choose another",
         request.lease_id());
  }
  const SegmentId id = earlier ? *earlier : Hold(client, request, key);
  const Ledger::Entry entry = ledger_.entry(id);
  const std::shared_ptr<const Segment> segment = segments_.at(id);
  Attachment attachment{.manifest = shares_.version(id).terms.manifest};
  *attachment.response.mutable_share() = DescribeShare(id);
  lock.unlock();
  try {
    const Bank& bank = catalog_.bank(entry.bank);
    if (const std::string mismatch = delivery.Mismatch(bank); !mismatch.empty()) {
      FailUnusable(request.name(), catalog_.name(entry.bank), mismatch);
    }
    Qualifier(caller).Qualify(*attachment.response.mutable_share());
    make_room(attachment.manifest->size());
    if (cancelled()) Fail(Code::kUnavailable, "the call was cancelled");
    *attachment.response.mutable_segment() = delivery.Send(catalog_, entry, *segment, *socket);
    return attachment;
  } catch (...) {
    if (!earlier) Release(client, request.lease_id());
    throw;
  }
}

SegmentId Broker::Hold(ClientId client, const v1::AttachRequest& request, const ShareKey& key) {
  const Credentials& who = roster_.Get(client).identity.credentials;
  if (ledger_.Find(client, request.lease_id())) {
    Fail(Code::kInvalidArgument, "lease_id {} is a lease. Choose another", request.lease_id());
  }
  const std::optional<SegmentId> id = shares_.Find(key);
  if (const Stored* damaged = id ? nullptr : FindDamaged(key)) {
    // Whether it was public is lost with its record.
    if (key.user != who.uid && !catalog_.access().Administers(who)) {
      Fail(Code::kDataLoss, "share {} cannot be read. Ask its owner to publish it again",
           Quote(request.name()));
    }
    Fail(Code::kDataLoss,
         "share {} cannot be read ({}). Publish it again with replace, or remove it with mtierctl "
         "rm",
         Quote(request.name()), damaged->share.damage);
  }
  if (!id) FailNoShare(request.name());
  if (key.user != who.uid && !shares_.version(*id).terms.is_public) FailPrivate(request.name());
  catalog_.access().RequireAdmission(who, ledger_.entry(*id).bank,
                                     shares_.version(*id).terms.former_groups);
  RequireLeaseRoom(client);
  shares_.Hold(client, request.lease_id(), *id);
  return *id;
}

void Broker::FailNoShare(const std::string& name) const {
  for (BankId bank = 0; bank < catalog_.size(); ++bank) {
    if (const std::string why = catalog_.bank(bank).WhySharesAreHidden(); !why.empty()) {
      Fail(Code::kNotFound,
           "there is no share {} in this run, and {}. If it is there, try again when that run has "
           "ended",
           Quote(name), why);
    }
  }
  FailMissing(name);
}

void Broker::Unpublish(ClientId client, const std::string& name) {
  const Credentials who = CredentialsOf(client);
  const ShareKey key = MustResolve(name, who.uid);
  RequireRightToRemove(catalog_.access(), who, key, name);
  const Cancelled never = [] { return false; };
  Versions versions;
  Lock lock(mutex_);
  AwaitName(lock, key, {never, Clock::now() + kLeaseWait});
  versions = VersionsOf(key);
  if (versions.empty()) FailNoShare(name);
  shares_.ClaimToRemove(key);
  lock.unlock();
  try {
    for (const auto& version : versions) version->Pin();
  } catch (...) {
    lock.lock();
    shares_.Abandon(key);
    throw;
  }
  lock.lock();
  const std::string problem = Unstore(lock, key, versions);
  shares_.Abandon(key);
  changed_.notify_all();
  if (!problem.empty()) Fail(Code::kInternal, "share {} stays: {}", Quote(name), problem);
  // A transient share may have ended meanwhile.
  if (shares_.Find(key)) Reap(shares_.Unpublish(key));
  lock.unlock();
  if (key.user != who.uid) spdlog::info("uid {} removed share {}", who.uid, Quote(name));
}

v1::ListSharesResponse Broker::ListShares(ClientId client,
                                          const v1::ListSharesRequest& request) const {
  const Credentials who = CredentialsOf(client);
  const bool sees_all = catalog_.access().Administers(who);
  v1::ListSharesResponse response;
  const auto add = [&](SegmentId id) {
    const Shares::Terms& terms = shares_.version(id).terms;
    if (sees_all || terms.is_public || terms.key.user == who.uid) {
      *response.add_shares() = DescribeShare(id);
    }
  };
  if (!request.has_name()) {
    const Lock lock(mutex_);
    for (const auto& [key, id] : shares_.names()) add(id);
  } else if (const auto key = Resolve(ParseShareName(request.name()), who.uid)) {
    const Lock lock(mutex_);
    if (const std::optional<SegmentId> id = shares_.Find(*key)) {
      add(*id);
    } else if (const Stored* damaged = FindDamaged(*key);
               damaged != nullptr && (sees_all || key->user == who.uid)) {
      v1::Share& share = *response.add_damaged();
      share.set_name(key->name);
      share.set_uid(key->user);
      share.set_bank_id(damaged->bank);
      share.set_bank(catalog_.name(damaged->bank));
    }
  }
  Qualifier qualifier(who.uid);
  for (v1::Share& share : *response.mutable_shares()) qualifier.Qualify(share);
  for (v1::Share& share : *response.mutable_damaged()) qualifier.Qualify(share);
  return response;
}

size_t Broker::ShareCount() const {
  const Lock lock(mutex_);
  return shares_.names().size();
}

v1::Share Broker::DescribeShare(SegmentId segment) const {
  const Shares::Version& version = shares_.version(segment);
  const Ledger::Entry& entry = ledger_.entry(segment);
  v1::Share share;
  share.set_name(version.terms.key.name);
  share.set_uid(version.terms.key.user);
  share.set_bank_id(entry.bank);
  share.set_bank(catalog_.name(entry.bank));
  share.set_size_bytes(entry.size);
  share.set_readers(version.readers.size());
  share.set_is_public(version.terms.is_public);
  share.set_keep(!version.terms.transient);
  share.set_version_id(version.terms.id.second);
  share.set_version(version.terms.version);
  share.set_temporary(temporary_.contains(segment));
  return share;
}

}  // namespace mtier::daemon
