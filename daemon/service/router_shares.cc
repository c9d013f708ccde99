// The router's shares. A name is looked for in this node's banks first, and then at each agent. A
// share only ever moves in that direction, so a search cannot miss one that moves meanwhile.
#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/protocol.h"
#include "common/text.h"
#include "daemon/banks/inherited.h"
#include "daemon/service/delivery.h"
#include "daemon/service/router.h"
#include "daemon/service/share_lookup.h"

namespace mtier::daemon {
namespace {

constexpr size_t kMaxHoldsOfClient = 8192;
constexpr size_t kMaxPublishedKept = 64;

// A name that means `key` to any caller, on any machine, with no user to look up.
std::string ByUid(const ShareKey& key) { return fmt::format("{}/{}", key.user, key.name); }

bool IsEmpty(const v1::ListSharesResponse& list) {
  return list.shares().empty() && list.damaged().empty();
}

// Throws unless the search found something.
const FarShares::Found& First(const FarShares::Search& search, const std::string& name) {
  if (!search.found.empty()) return search.found[0];
  if (!search.offline) FailMissing(name);
  Fail(search.offline->code() == Code::kNotYet ? Code::kNotYet : Code::kNotFound,
       "there is no share {} within reach, and {}. If it is there, start that agent; otherwise see "
       "mtierctl shares",
       Quote(name), search.offline->what());
}

[[noreturn]] void FailOffline(const std::string& bank, const Offline& offline) {
  Fail(offline.code(), "bank {} is offline ({}). Check that its agent is running and in reach",
       Quote(bank), offline.what());
}

[[noreturn]] void FailExists(const v1::Share& share) {
  Fail(Code::kAlreadyExists,
       "share {} already exists, in bank {}. Publish with replace, remove it, or choose another "
       "name",
       Quote(share.name()), Quote(share.bank()));
}

}  // namespace

v1::Share Router::Publish(ClientId client, const v1::PublishRequest& request,
                          const Broker::Cancelled& cancelled) {
  if (request.newer_than() != 0) {
    Fail(Code::kInvalidArgument, "newer_than is only for a daemon to send to an agent. Leave it 0");
  }
  if (catalog_.dpu_banks().empty()) return broker_.Publish(client, request, cancelled);
  CheckPublication(request.name(), request.manifest().size());
  const Wait wait{cancelled};
  const Call call(*this, client, request.lease_id(), wait);
  const Broker::Leased leased = broker_.Inspect(client, request.lease_id());
  {
    const std::lock_guard lock(mutex_);
    auto& published = guests_[client].published;
    if (leased.segment) {
      std::erase_if(published,
                    [&](const auto& entry) { return entry.first == request.lease_id(); });
    }
    for (const auto& [lease, share] : published) {
      if (lease == request.lease_id() && share.name() == request.name()) return share;
    }
  }
  // A retry of a local publication, or a mistake.
  if (!leased.segment) return broker_.Publish(client, request, cancelled);

  const Credentials who = broker_.IdentityOf(client).credentials;
  const ShareKey key{who.uid, request.name()};
  const Turns<ShareKey>::Turn turn(name_turns_, key, wait);
  const DpuBank* target = catalog_.dpu(leased.bank);
  // The name is unique in the place where it is going without any help.
  std::vector<FarShares::Found> far = far_.Find(key, who, wait).found;
  for (const FarShares::Found& found : far) broker_.AdvanceVersion(found.share.version());
  v1::ListSharesResponse local;
  if (target != nullptr) {
    const std::string agent = target->Look().welcome.boot_id();
    std::erase_if(far, [&](const auto& found) { return found.seen.welcome.boot_id() == agent; });
    v1::ListSharesRequest by_name;
    by_name.set_name(key.name);
    local = broker_.ListShares(client, by_name);
  }
  if (!request.replace() && !local.shares().empty()) FailExists(local.shares(0));
  if (!request.replace() && !local.damaged().empty()) FailExists(local.damaged(0));
  if (!request.replace() && !far.empty()) FailExists(far[0].share);
  // The versions at other agents stay, since other nodes may see no other.
  if (target == nullptr) return broker_.Publish(client, request, cancelled);
  v1::Share share = PublishFar(client, request, leased, wait);
  if (request.replace()) RemoveLocal(client, key.name);
  return share;
}

v1::Share Router::PublishFar(ClientId client, const v1::PublishRequest& request,
                             const Broker::Leased& leased, const Wait& wait) {
  const DpuBank& bank = *catalog_.dpu(leased.bank);
  auto* own = dynamic_cast<FarSegment*>(leased.segment.get());
  if (own == nullptr) FailInherited();
  FarSegment& segment = *own;
  v1::AgentRequest forwarded = segment.NewRequest();
  *forwarded.mutable_publish() = request;
  forwarded.mutable_publish()->set_lease_id(segment.id());
  forwarded.mutable_publish()->set_newer_than(broker_.AdvanceVersion(0));
  const Sighting seen = bank.Look();
  v1::Share share;
  try {
    bank.RequireReady(seen);
    if (seen.welcome.boot_id() != segment.boot_id()) {
      Fail(Code::kDataLoss,
           "cannot publish {}: agent {} has restarted, and what was written there is lost. Write "
           "it again",
           Quote(request.name()), bank.link().address());
    }
    share = bank.Call(seen, forwarded, wait).publish().share();
  } catch (const Offline& offline) {
    FailOffline(catalog_.name(leased.bank), offline);
  }
  segment.Disown();
  broker_.AdvanceVersion(share.version());
  broker_.Release(client, request.lease_id());
  far_.Localise(share, leased.bank, seen);
  const std::lock_guard lock(mutex_);
  auto& published = guests_[client].published;
  if (published.size() == kMaxPublishedKept) published.pop_front();
  published.emplace_back(request.lease_id(), share);
  return share;
}

void Router::RemoveLocal(ClientId client, const std::string& name) {
  try {
    broker_.Unpublish(client, name);
  } catch (const Failure& failure) {
    if (failure.code() == Code::kNotFound) return;
    spdlog::warn("an older version of share {} stays: {}", Quote(name), failure.what());
  }
}

Broker::Attachment Router::Attach(ClientId client, const v1::AttachRequest& request,
                                  const Broker::Cancelled& cancelled,
                                  const std::function<void(size_t)>& make_room) {
  if (catalog_.dpu_banks().empty()) return broker_.Attach(client, request, cancelled, make_room);
  const Wait wait{cancelled};
  const Call call(*this, client, request.lease_id(), wait);
  const auto resolve = [&] {
    return MustResolve(request.name(), broker_.IdentityOf(client).credentials.uid);
  };
  if (const std::optional<Hold> earlier = FindHold(client, request.lease_id())) {
    if (earlier->key != resolve()) {
      Fail(Code::kInvalidArgument, "lease_id {} is a hold on another share. Choose another",
           request.lease_id());
    }
    return AttachFar(client, request, *earlier, wait, make_room);
  }
  try {
    return broker_.Attach(client, request, cancelled, make_room);
  } catch (const Failure& failure) {
    if (failure.code() != Code::kNotFound) throw;
  }
  const Hold hold = NewHold(client, request, resolve(), wait);
  Broker::Attachment attachment = AttachFar(client, request, hold, wait, make_room);
  const std::lock_guard lock(mutex_);
  guests_[client].holds.emplace(request.lease_id(), hold);
  return attachment;
}

Router::Hold Router::NewHold(ClientId client, const v1::AttachRequest& request, const ShareKey& key,
                             const Wait& wait) {
  const Identity who = broker_.IdentityOf(client);
  const FarShares::Search search = far_.Find(key, who.credentials, wait);
  const auto& [share, seen, damaged] = First(search, request.name());
  // Of a damaged one, the agent says as much as this caller may know.
  if (key.user != who.credentials.uid && !share.is_public() && !damaged)
    FailPrivate(request.name());
  catalog_.access().RequireAdmission(who.credentials, share.bank_id());
  const DpuBank& bank = *catalog_.dpu(share.bank_id());
  for (const std::string& mismatch : {Delivery(request).Mismatch(bank), bank.Mismatch(seen)}) {
    if (!mismatch.empty()) FailUnusable(request.name(), share.bank(), mismatch);
  }
  if (const std::lock_guard lock(mutex_); guests_[client].holds.size() >= kMaxHoldsOfClient) {
    Fail(Code::kOutOfMemory, "this client is at the limit of {} attached shares",
         kMaxHoldsOfClient);
  }
  return {key, share.bank_id(),
          bank.NewSegment(seen, {client, who.credentials.uid, who.pid, who.job, ProgramOf(who)})};
}

Broker::Attachment Router::AttachFar(ClientId client, const v1::AttachRequest& request,
                                     const Hold& hold, const Wait& wait,
                                     const std::function<void(size_t)>& make_room) {
  const Delivery delivery(request);
  const DpuBank& bank = *catalog_.dpu(hold.bank);
  v1::AgentRequest forwarded = hold.segment->NewRequest();
  forwarded.mutable_attach()->set_lease_id(hold.segment->id());
  forwarded.mutable_attach()->set_name(ByUid(hold.key));
  // The manifest's size is not known until it is here.
  make_room(kMaxManifestBytes);
  Sighting seen;
  v1::AgentReply reply;
  try {
    seen = bank.Reach(wait);
    if (seen.welcome.boot_id() != hold.segment->boot_id()) {
      Fail(hold.segment->size() > 0 ? Code::kDataLoss : Code::kNotYet,
           "agent {} has restarted, and has no hold on {}. Attach it anew", bank.link().address(),
           Quote(request.name()));
    }
    reply = bank.Call(seen, forwarded, wait);
  } catch (const Offline& offline) {
    FailOffline(catalog_.name(hold.bank), offline);
  }
  v1::AttachResponse& response = *reply.mutable_attach();
  hold.segment->Granted(response.segment().size_bytes(), 1);
  if (!far_.Localise(*response.mutable_share(), hold.bank, seen)) {
    Fail(Code::kNotYet, "share {} has just moved to another bank. Try again",
         Quote(request.name()));
  }
  Qualifier(broker_.IdentityOf(client).credentials.uid).Qualify(*response.mutable_share());
  auto manifest = std::make_shared<const std::string>(std::move(*response.mutable_manifest()));
  make_room(manifest->size());
  wait.Check();
  *response.mutable_segment() = delivery.Send(
      catalog_, {.bank = hold.bank, .size = hold.segment->size()}, *hold.segment, Fd());
  return {std::move(response), std::move(manifest)};
}

void Router::Unpublish(ClientId client, const std::string& name,
                       const Broker::Cancelled& cancelled) {
  if (catalog_.dpu_banks().empty()) return broker_.Unpublish(client, name);
  const Credentials who = broker_.IdentityOf(client).credentials;
  const ShareKey key = MustResolve(name, who.uid);
  RequireRightToRemove(catalog_.access(), who, key, name);
  const Wait wait{cancelled};
  const Turns<ShareKey>::Turn turn(name_turns_, key, wait);
  try {
    return broker_.Unpublish(client, key.user == who.uid ? key.name : ByUid(key));
  } catch (const Failure& failure) {
    if (failure.code() != Code::kNotFound) throw;
  }
  const FarShares::Found found = First(far_.Find(key, who, wait), name);
  try {
    far_.Remove(found, wait);
  } catch (const Offline& offline) {
    FailOffline(found.share.bank(), offline);
  }
  if (key.user != who.uid) spdlog::info("uid {} removed share {}", who.uid, Quote(name));
}

v1::ListSharesResponse Router::ListShares(ClientId client, const v1::ListSharesRequest& request,
                                          const Broker::Cancelled& cancelled) const {
  if (catalog_.dpu_banks().empty()) return broker_.ListShares(client, request);
  const Credentials who = broker_.IdentityOf(client).credentials;
  v1::ListSharesResponse response;
  std::vector<FarShares::Found> far;
  if (!request.has_name()) {
    response = broker_.ListShares(client, request);
    far = far_.List(who, {cancelled}).found;
  } else if (const auto key = Resolve(ParseShareName(request.name()), who.uid)) {
    response = broker_.ListShares(client, request);
    if (!IsEmpty(response)) return response;
    far = far_.Find(*key, who, {cancelled}).found;
    far.resize(std::min<size_t>(far.size(), 1));
    if (far.empty() && key->user == who.uid) {
      if (const auto bank = far_.OfflineBankOf(*key)) response.set_offline_bank_id(*bank);
    }
  }
  Qualifier qualifier(who.uid);
  for (auto& [share, seen, damaged] : far) {
    if (!catalog_.access().Administers(who) && !share.is_public() && share.uid() != who.uid)
      continue;
    qualifier.Qualify(share);
    *(damaged ? response.add_damaged() : response.add_shares()) = std::move(share);
  }
  auto& shares = *response.mutable_shares();
  std::stable_sort(shares.pointer_begin(), shares.pointer_end(), [](auto* a, auto* b) {
    return std::forward_as_tuple(a->uid(), a->name()) < std::forward_as_tuple(b->uid(), b->name());
  });
  return response;
}

}  // namespace mtier::daemon
