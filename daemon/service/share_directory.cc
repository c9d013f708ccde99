#include "daemon/service/share_directory.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/protocol.h"
#include "common/random.h"
#include "common/text.h"
#include "daemon/banks/disk/share_file.h"
#include "daemon/policy/share_name.h"

namespace mtier::daemon {
namespace {

// As many as a client can have calls in progress.
constexpr size_t kMaxPublishedKept = 64;
constexpr size_t kMaxRemoteHoldsOfClient = 8192;

[[noreturn]] void FailExists(const FoundShare& found) {
  Fail(Code::kAlreadyExists,
       "share {} already exists, in bank {}{}. Publish with replace, remove it, or choose another "
       "name",
       Quote(found.share.name()), Quote(found.share.bank()),
       found.damage.empty() ? "" : fmt::format(", though it cannot be read ({})", found.damage));
}

// Returns what `ask` does, and names the bank if it is offline.
auto AtAgentOf(const std::string& bank, const auto& ask) {
  try {
    return ask();
  } catch (const Offline& offline) {
    Fail(offline.code(), "bank {} is offline ({}). Check that its agent is running and in reach",
         Quote(bank), offline.what());
  }
}

void RequireRightToAttach(const Catalog& catalog, const Credentials& who, const std::string& name,
                          const FoundShare& found) {
  const bool own = found.share.uid() == who.uid;
  // Whether a damaged one was public is lost with its record. Of a remote one the agent says this.
  if (!found.damage.empty() && !own && !catalog.access().Administers(who)) {
    Fail(Code::kDataLoss, "share {} cannot be read. Ask its owner to publish it again",
         Quote(name));
  }
  if (!found.damage.empty()) {
    Fail(Code::kDataLoss,
         "share {} cannot be read ({}). Publish it again with replace, or remove it with mtierctl "
         "rm",
         Quote(name), found.damage);
  }
  if (!own && !found.share.is_public() && !found.damaged) {
    Fail(Code::kPermission, "share {} is private to its owner. Ask them to publish it as public",
         Quote(name));
  }
  catalog.access().RequireAdmission(who, found.share.bank_id(), found.former_groups);
}

}  // namespace

v1::Share ShareDirectory::Publish(const CallContext& call, const v1::PublishRequest& request) {
  if (request.newer_than() != 0 && !call.client.via_agent) {
    Fail(Code::kInvalidArgument, "newer_than is only for a daemon to send to an agent. Leave it 0");
  }
  CheckShareName(request.name());
  if (request.manifest().size() > kMaxManifestBytes) {
    Fail(Code::kInvalidArgument,
         "the manifest of share {} has {} bytes, and the limit is {}. Publish it in parts",
         Quote(request.name()), request.manifest().size(), FormatSize(kMaxManifestBytes));
  }
  RequireParticipant(call.client, "publish");
  const ShareKey key{call.client.credentials.uid, request.name()};
  const LeaseId lease = request.lease_id();
  const LeaseIdLock lease_lock(state_, call, lease);
  const KeyedMutex<ShareKey>::Lock name_lock(state_.name_locks, key, call);
  const BankSegment leased = state_.FindLease(call.client.id, lease);
  if (!leased.segment) {
    const MutexLock lock(state_.mutex);
    for (const auto& [was, share] : state_.clients.Get(call.client.id).published) {
      if (was == lease && share.name() == key.name) return share;
    }
    Fail(Code::kInvalidArgument, "cannot publish {}: this client has no lease {}. Lease it first",
         Quote(key.name), lease);
  }

  // The loser of a race learns of it before sealing, and so keeps a lease that it can write.
  const auto catalog = state_.catalog();
  const RemoteShareStore* target = catalog->bank(leased.bank).remote_shares();
  std::vector<FoundShare> others = remote_.Find(*catalog, call, key).found;
  {
    const MutexLock lock(state_.mutex);
    for (const FoundShare& other : others) AdvanceVersion(other.share.version());
    if (auto local = FindLocal(key)) others.insert(others.begin(), std::move(*local));
  }
  // The agent that it goes to checks the name itself, and knows a repeated request when it sees
  // one.
  if (target != nullptr) {
    const std::string agent = target->agent_id();
    std::erase_if(others, [&](const FoundShare& other) { return other.agent_id == agent; });
  }
  if (!request.replace() && !others.empty()) FailExists(others[0]);
  // The versions at other agents stay, since other nodes may see no other.
  return target != nullptr ? PublishRemotely(call, request, leased)
                           : PublishLocally(call, request, *leased.segment);
}

v1::Share ShareDirectory::PublishLocally(const CallContext& call, const v1::PublishRequest& request,
                                         Segment& segment) {
  const ClientId client = call.client.id;
  const LeaseId lease = request.lease_id();
  const ShareKey key{call.client.credentials.uid, request.name()};
  Shares::Terms terms{
      .key = key,
      .manifest = std::make_shared<std::string>(request.manifest()),
      .is_public = request.is_public(),
      .transient = request.transient(),
      .id = {key.user, request.version_id() != 0 ? request.version_id() : RandomId()}};
  const MutexLock lock(state_.mutex);
  const auto catalog = state_.catalog();
  Versions earlier = VersionsOf(key);
  terms.version = state_.last_version = AdvanceVersion(request.newer_than()) + 1;
  state_.shares.Claim(terms);
  SegmentId id = 0;
  try {
    {
      const MutexUnlock unlock(state_.mutex);
      segment.Seal();
      for (const auto& version : earlier) version->Pin();
    }
    id = Store(*catalog, terms, client, lease);
  } catch (...) {
    state_.shares.Abandon(key);
    throw;
  }
  const std::string problem = Unstore(key, std::move(earlier));
  state_.Reap(state_.shares.Commit(key, id, client));
  v1::Share share = Describe(id);
  RememberForRetry(client, lease, share);
  if (!state_.clients.all().contains(client)) state_.Reap(state_.shares.Disconnect(client));
  // A reload that came meanwhile did not see this share.
  if (catalog != state_.catalog()) {
    const MutexUnlock unlock(state_.mutex);
    recovery_.RecordGroups();
  }
  if (problem.empty()) return share;
  Fail(Code::kDataLoss,
       "share {} is published, but its earlier version may come back after a restart: {}",
       Quote(key.name), problem);
}

v1::Share ShareDirectory::PublishRemotely(const CallContext& call, v1::PublishRequest request,
                                          const BankSegment& leased) {
  const auto catalog = state_.catalog();
  const ShareKey key{call.client.credentials.uid, request.name()};
  v1::Share share;
  {
    const MutexLock lock(state_.mutex);
    request.set_newer_than(AdvanceVersion(0));
    {
      const MutexUnlock unlock(state_.mutex);
      leased.segment->Seal();
      share = AtAgentOf(catalog->name(leased.bank),
                        [&] { return leased.segment->PublishAtAgent(call, request); });
    }
    remote_.Localise(share, *catalog, leased.bank);
    AdvanceVersion(share.version());
    state_.Release(call.client.id, request.lease_id());
    RememberForRetry(call.client.id, request.lease_id(), share);
  }
  // This node's own version would hide the new one.
  try {
    RemoveLocal(key, key.name);
  } catch (const Failure& failure) {
    spdlog::warn("an older version of share {} stays: {}", Quote(key.name), failure.what());
  }
  return share;
}

SegmentId ShareDirectory::Store(const Catalog& catalog, const Shares::Terms& terms, ClientId client,
                                LeaseId lease) {
  if (!state_.ledger.Find(client, lease)) {
    Fail(Code::kUnavailable, "the lease was given up while it was being published");
  }
  // What is stored cannot be taken back, so the client's death must no longer end the segment.
  const SegmentId id = state_.ledger.Share(client, lease);
  BankSegment shared = state_.Locate(id);
  const BankFacts& facts = catalog.bank(shared.bank).facts();
  const std::optional<SegmentId> earlier = state_.shares.Find(terms.key);
  const ShareRecord record{
      .uid = terms.key.user,
      .name = terms.key.name,
      .manifest = terms.manifest,
      .is_public = terms.is_public,
      .serial = terms.version * kSerialsPerVersion,
      .version_id = terms.id.second,
      .replaced_version_id = earlier ? state_.shares.version(*earlier).terms.id.second : 0,
      .bank = catalog.name(shared.bank),
      .allow_groups = catalog.config.banks[shared.bank].AllowedGids()};
  const bool on_disk =
      facts.kind == v1::BANK_KIND_DISK && !terms.transient && !state_.temporary.contains(id);
  state_.storing.emplace(client, lease);
  try {
    const MutexUnlock unlock(state_.mutex);
    if (on_disk) {
      shared.segment->Store(record);
    } else {
      shared.segment = store_.Keep(shared.segment, facts, {record, shared.size, terms.transient});
    }
  } catch (...) {
    if (state_.storing.erase({client, lease}) > 0 && state_.clients.all().contains(client)) {
      state_.ledger.Unshare(id, client, lease);
    } else {
      state_.ledger.EndShare(id);
      state_.Reap({id});
    }
    throw;
  }
  state_.segments[id] = std::move(shared.segment);
  state_.storing.erase({client, lease});
  return id;
}

std::string ShareDirectory::Unstore(const ShareKey& key, Versions versions) {
  std::string problem;
  const MutexUnlock unlock(state_.mutex);
  for (const std::shared_ptr<Segment>& version : versions) {
    try {
      version->Unstore();
    } catch (const std::exception& error) {
      problem = error.what();
    }
  }
  if (problem.empty()) {
    const MutexLock lock(state_.mutex);
    state_.damaged.erase(ShareFileName(key.user, key.name));
  }
  versions.clear();  // the last owner of a damaged file frees it, which is slow
  return problem;
}

v1::AttachResponse ShareDirectory::Attach(const CallContext& call, const v1::AttachRequest& request,
                                          const std::function<void(size_t)>& make_room) {
  const HandleExporter exporter(request);
  const ShareKey key = ResolveShare(request.name(), call.client.credentials.uid);
  RequireParticipant(call.client, "attach");
  const ClientId client = call.client.id;
  const LeaseId lease = request.lease_id();
  const LeaseIdLock lease_lock(state_, call, lease);
  const MutexLock lock(state_.mutex);
  const bool is_new = !state_.IsHold(client, lease);
  if (is_new) TakeHold(call, request, key);

  Hold hold = DescribeHold(client, lease);
  if (hold.key != key) {
    Fail(Code::kInvalidArgument, "lease_id {} is a hold on another share. Choose another", lease);
  }
  const std::shared_ptr<ClientChannel> channel = state_.clients.Get(client).channel;
  const auto catalog = state_.catalog();
  const Bank& bank = catalog->bank(hold.held.bank);
  const std::string& bank_name = catalog->name(hold.held.bank);
  const auto require_usable = [&](const std::string& mismatch) {
    if (mismatch.empty()) return;
    Fail(Code::kUnsupported,
         "share {} is in bank {}, which cannot be used: {}. Publish it in another bank",
         Quote(request.name()), Quote(bank_name), mismatch);
  };
  try {
    const MutexUnlock unlock(state_.mutex);
    require_usable(exporter.Mismatch(bank));
    v1::AttachResponse response;
    if (hold.remote) {
      make_room(kMaxManifestBytes);  // its size is not known until it is here
      response = AtAgentOf(bank_name, [&] {
        require_usable(bank.CheckReady(call));
        return hold.remote->Attach(call, key, request.name());
      });
      remote_.Localise(*response.mutable_share(), *catalog, hold.held.bank);
      hold.held.size = response.segment().size_bytes();
      make_room(response.manifest().size());
    } else {
      make_room(hold.manifest->size());
      response.set_manifest(*hold.manifest);
      *response.mutable_share() = hold.share;
    }
    OwnerPrefixer(call.client.credentials.uid).Apply(*response.mutable_share());
    call.ThrowIfCancelled();
    *response.mutable_segment() = exporter.Export(*catalog, hold.held, *channel);
    return response;
  } catch (...) {
    if (is_new) state_.Release(client, lease);
    throw;
  }
}

ShareDirectory::Hold ShareDirectory::DescribeHold(ClientId client, LeaseId lease) const {
  if (const std::optional<SegmentId> id = state_.shares.FindHold(client, lease)) {
    const Shares::Terms& terms = state_.shares.version(*id).terms;
    return {terms.key, state_.Locate(*id), nullptr, Describe(*id), terms.manifest};
  }
  const RemoteHold& hold = state_.clients.Get(client).remote_holds.at(lease);
  return {hold.key, {hold.bank, 0, hold.segment}, hold.segment};
}

void ShareDirectory::TakeHold(const CallContext& call, const v1::AttachRequest& request,
                              const ShareKey& key) {
  const ClientId client = call.client.id;
  const LeaseId lease = request.lease_id();
  if (state_.ledger.Find(client, lease)) {
    Fail(Code::kInvalidArgument, "lease_id {} is a lease. Choose another", lease);
  }
  std::optional<FoundShare> found = FindLocal(key);
  if (!found) {
    const MutexUnlock unlock(state_.mutex);
    found = FindRemote(call, key, request.name());
  }
  const auto catalog = state_.catalog();
  RequireRightToAttach(*catalog, call.client.credentials, request.name(), *found);
  RemoteHold remote{key, found->share.bank_id()};
  if (const RemoteShareStore* store = catalog->bank(remote.bank).remote_shares()) {
    const MutexUnlock unlock(state_.mutex);
    remote.segment = store->NewHold(call.client);
  } else {
    state_.RequireRoomToHold(client);
    return state_.shares.Hold(client, lease, *state_.shares.Find(key));
  }
  std::map<LeaseId, RemoteHold>& holds = state_.clients.Get(client).remote_holds;
  if (holds.size() >= kMaxRemoteHoldsOfClient) {
    Fail(Code::kOutOfMemory, "this client is at the limit of {} attached shares in dpu banks",
         kMaxRemoteHoldsOfClient);
  }
  holds[lease] = std::move(remote);
}

void ShareDirectory::Unpublish(const CallContext& call, const std::string& name) {
  const Credentials& who = call.client.credentials;
  const ShareKey key = ResolveShare(name, who.uid);
  if (key.user != who.uid) {
    state_.catalog()->access().RequireAdministrator(
        who, fmt::format("remove another user's share, {}", Quote(name)));
  }
  const KeyedMutex<ShareKey>::Lock name_lock(state_.name_locks, key, call);
  if (!RemoveLocal(key, name)) {
    const v1::Share share = FindRemote(call, key, name).share;
    const RemoteShareStore& store = *state_.catalog()->bank(share.bank_id()).remote_shares();
    AtAgentOf(share.bank(), [&] { store.Unpublish(call, key); });
    remote_.Forget(key);
  }
  if (key.user != who.uid) spdlog::info("uid {} removed share {}", who.uid, Quote(name));
}

bool ShareDirectory::RemoveLocal(const ShareKey& key, const std::string& name) {
  const MutexLock lock(state_.mutex);
  Versions versions = VersionsOf(key);
  if (versions.empty()) return false;
  {
    const MutexUnlock unlock(state_.mutex);
    for (const auto& version : versions) version->Pin();
  }
  const std::string problem = Unstore(key, std::move(versions));
  if (!problem.empty()) Fail(Code::kInternal, "share {} stays: {}", Quote(name), problem);
  // A transient share may have ended meanwhile.
  if (state_.shares.Find(key)) state_.Reap(state_.shares.Unpublish(key));
  return true;
}

v1::ListSharesResponse ShareDirectory::List(const CallContext& call,
                                            const v1::ListSharesRequest& request) {
  const Credentials& who = call.client.credentials;
  const auto catalog = state_.catalog();
  v1::ListSharesResponse response;
  std::vector<FoundShare> all;
  if (!request.has_name()) {
    {
      const MutexLock lock(state_.mutex);
      for (const auto& [key, id] : state_.shares.names()) all.push_back({Describe(id)});
    }
    std::ranges::move(remote_.Find(*catalog, call, std::nullopt).found, std::back_inserter(all));
    std::ranges::stable_sort(all, {}, [](const FoundShare& found) {
      return std::pair(found.share.uid(), std::string_view(found.share.name()));
    });
  } else if (const auto key = TryResolveShare(request.name(), who.uid)) {
    {
      const MutexLock lock(state_.mutex);
      if (auto local = FindLocal(*key)) all.push_back(std::move(*local));
    }
    if (all.empty()) {
      const RemoteShareFinder::Result remote = remote_.Find(*catalog, call, key);
      if (!remote.found.empty()) all.push_back(remote.found[0]);
      if (all.empty() && remote.last_seen_in && key->user == who.uid) {
        response.set_offline_bank_id(*remote.last_seen_in);
      }
    }
  }
  const bool sees_all = catalog->access().Administers(who);
  OwnerPrefixer prefixer(who.uid);
  for (FoundShare& found : all) {
    if (!sees_all && !found.share.is_public() && found.share.uid() != who.uid) continue;
    prefixer.Apply(found.share);
    *(found.damaged ? response.add_damaged() : response.add_shares()) = std::move(found.share);
  }
  return response;
}

size_t ShareDirectory::CountLocal() const {
  const MutexLock lock(state_.mutex);
  return state_.shares.names().size();
}

std::optional<FoundShare> ShareDirectory::FindLocal(const ShareKey& key) const {
  FoundShare found;
  if (const std::optional<SegmentId> id = state_.shares.Find(key)) {
    found.share = Describe(*id);
    found.former_groups = state_.shares.version(*id).terms.former_groups;
    return found;
  }
  const auto damaged = state_.damaged.find(ShareFileName(key.user, key.name));
  if (damaged == state_.damaged.end()) return std::nullopt;
  found.share.set_name(key.name);
  found.share.set_uid(key.user);
  found.share.set_bank_id(damaged->second.bank);
  found.share.set_bank(state_.catalog()->name(damaged->second.bank));
  found.damaged = true;
  found.damage = damaged->second.damage;
  return found;
}

FoundShare ShareDirectory::FindRemote(const CallContext& call, const ShareKey& key,
                                      const std::string& name) {
  const auto catalog = state_.catalog();
  const RemoteShareFinder::Result result = remote_.Find(*catalog, call, key);
  if (!result.found.empty()) return result.found[0];
  if (result.offline) {
    Fail(result.offline->code() == Code::kNotYet ? Code::kNotYet : Code::kNotFound,
         "there is no share {} within reach, and {}. If it is there, start that agent; otherwise "
         "see mtierctl shares",
         Quote(name), result.offline->what());
  }
  for (const Catalog::Slot& slot : catalog->slots) {
    const std::string why = slot.bank->WhySharesAreHidden();
    if (why.empty()) continue;
    Fail(Code::kNotFound,
         "there is no share {} in this run, and {}. If it is there, try again when that run has "
         "ended",
         Quote(name), why);
  }
  Fail(Code::kNotFound,
       "there is no share {}. Publish it, or see mtierctl shares; another user's is USER/NAME",
       Quote(name));
}

ShareDirectory::Versions ShareDirectory::VersionsOf(const ShareKey& key) const {
  Versions versions;
  if (const auto id = state_.shares.Find(key)) versions.push_back(state_.segments.at(*id));
  const auto [first, last] = state_.damaged.equal_range(ShareFileName(key.user, key.name));
  for (auto entry = first; entry != last; ++entry) versions.push_back(entry->second.segment);
  return versions;
}

v1::Share ShareDirectory::Describe(SegmentId segment) const {
  const Shares::Version& version = state_.shares.version(segment);
  const Ledger::Entry& entry = state_.ledger.entry(segment);
  v1::Share share;
  share.set_name(version.terms.key.name);
  share.set_uid(version.terms.key.user);
  share.set_bank_id(entry.bank);
  share.set_bank(state_.catalog()->name(entry.bank));
  share.set_size_bytes(entry.size);
  share.set_readers(version.readers.size());
  share.set_is_public(version.terms.is_public);
  share.set_keep(!version.terms.transient);
  share.set_version_id(version.terms.id.second);
  share.set_version(version.terms.version);
  share.set_temporary(state_.temporary.contains(segment));
  return share;
}

// Versions follow the clock, so that they rise even across a restart that keeps no share. In
// microseconds they fit the 53 bits that a JSON reader keeps.
uint64_t ShareDirectory::AdvanceVersion(uint64_t seen) {
  const auto elapsed = std::chrono::system_clock::now().time_since_epoch();
  const uint64_t now = std::chrono::duration_cast<std::chrono::microseconds>(elapsed).count();
  return state_.last_version = std::max({state_.last_version, seen, now});
}

void ShareDirectory::RememberForRetry(ClientId client, LeaseId lease, const v1::Share& share) {
  if (!state_.clients.all().contains(client)) return;
  auto& published = state_.clients.Get(client).published;
  if (published.size() == kMaxPublishedKept) published.pop_front();
  published.emplace_back(lease, share);
}

}  // namespace mtier::daemon
