#include "daemon/service/recovery.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/protocol.h"
#include "common/text.h"
#include "daemon/banks/disk/disk_bank.h"
#include "daemon/banks/inherited.h"

namespace mtier::daemon {
namespace {

constexpr size_t kMaxDamageLogged = 16;
// Running clients look for a new daemon every 100 ms.
constexpr std::chrono::milliseconds kDeclarationWait{250};

ShareKey KeyOf(const StoredShare& share) { return {share.record.uid, share.record.name}; }

std::vector<RecoveredShare> RecoverFromBanks(const Catalog& catalog, BankId first) {
  std::vector<RecoveredShare> found;
  for (BankId bank = first; bank < catalog.size(); ++bank) {
    for (StoredShare& share : catalog.bank(bank).Recover()) {
      found.push_back({std::move(share), bank});
    }
  }
  return found;
}

BankId AddRetired(Catalog& catalog, BankConfig config, std::shared_ptr<Bank> bank) {
  catalog.config.banks.push_back(std::move(config));
  catalog.slots.push_back({.bank = std::move(bank), .retired = true});
  return catalog.size() - 1;
}

// Serves the shares that the default disk bank held before banks were listed in its place.
void AddUnlistedDefault(Catalog& catalog) {
  const std::optional<BankConfig>& unlisted = catalog.config.unlisted_default;
  if (!unlisted) return;
  const std::string path = unlisted->settings.Get("path", "").Text();
  if (!HoldsShares(path)) return;
  try {
    const std::shared_ptr<Bank> bank = OpenDiskBank(unlisted->settings, unlisted->role);
    bank->Start();
    spdlog::warn(
        "the default disk bank is not among the banks listed, but has shares in {}. They are in "
        "retired bank {} until they are removed",
        Quote(path), AddRetired(catalog, *unlisted, bank));
  } catch (const Failure& failure) {
    spdlog::warn("the default disk bank's shares in {} are out of reach: {}", Quote(path),
                 failure.what());
  }
}

// Adds a bank if the configuration no longer has the share's.
BankId BankFor(Catalog& catalog, const DescriptorStore::Label& label) {
  for (const BankId id : catalog.ids()) {
    const Catalog::Slot& slot = catalog.slots[id];
    const BankFacts& facts = slot.bank->facts();
    if (facts.kind != label.kind || Lower(catalog.name(id)) != Lower(label.record.bank)) continue;
    // BringOnline checks this once the GPU can be asked.
    if (slot.is_offline_gpu() && facts.gpu_uuid.empty()) slot.placeholder->SetGpu(label.gpu_uuid);
    if (facts.gpu_uuid == label.gpu_uuid) return id;
  }
  return AddRetired(catalog,
                    {.name = label.record.bank, .settings = Table(), .role = BankRole::kAbsent},
                    NewAbsentBank(label.kind, label.handle_type, label.gpu_uuid));
}

Shares::Terms TermsOf(const RecoveredShare& share, const BankConfig& bank) {
  const ShareRecord& record = share.record;
  const bool same_bank = bank.role != BankRole::kAbsent && Lower(bank.name) == Lower(record.bank);
  return {.key = KeyOf(share),
          .manifest = record.manifest,
          .is_public = record.is_public,
          .transient = share.transient,
          .id = {record.uid, record.version_id},
          .version = std::max<uint64_t>(record.serial / kSerialsPerVersion, 1),
          .former_groups = same_bank ? Gids() : record.allow_groups};
}

// Of a version that was being replaced from another bank when the daemon ended.
void RemoveOlder(const StoredShare& share) {
  try {
    share.segment->Pin();
    share.segment->Unstore();
    spdlog::info("removed an older version of share {}", Quote(share.record.name));
  } catch (const Failure& failure) {
    spdlog::warn("an older version of share {} stays: {}", Quote(share.record.name),
                 failure.what());
  }
}

}  // namespace

void Recovery::RecoverShares() {
  const MutexLock reconfiguring(state_.reconfiguring);
  Catalog catalog = *state_.catalog();
  AddUnlistedDefault(catalog);
  std::vector<RecoveredShare> found = RecoverFromBanks(catalog, 0);
  for (auto& [label, exported, place] : store_.TakeFound()) {
    const BankId bank = BankFor(catalog, label);
    try {
      auto segment = InheritSegment(catalog.bank(bank), label.size, label.handle_type, exported);
      found.push_back(
          {{.segment = store_.Resume(std::move(segment), std::move(place), label.record),
            .record = label.record,
            .size = label.size,
            .transient = label.transient},
           bank});
    } catch (const Failure& failure) {
      spdlog::warn("leaving alone share {} in systemd's descriptor store: {}",
                   Quote(label.record.name), failure.what());
    }
    exported.Reset();
  }
  Restore(catalog, std::move(found), false);
  RecordGroups();
}

void Recovery::AdoptWithNewBanks(const Catalog& next) {
  const BankId first_new = state_.catalog()->size();
  try {
    for (BankId id = first_new; id < next.size(); ++id) next.bank(id).Start();
    Restore(next, RecoverFromBanks(next, first_new), true);
  } catch (const Failure&) {
    for (BankId id = first_new; id < next.size(); ++id) next.bank(id).UndoStart();
    throw;
  }
}

void Recovery::Restore(const Catalog& catalog, std::vector<RecoveredShare> found,
                       bool refuse_taken_names) {
  std::ranges::sort(found, std::greater(), [](auto& share) { return share.record.serial; });
  std::vector<const RecoveredShare*> damaged;
  std::vector<const RecoveredShare*> named;
  // Those whose name a later share has, and whether that one replaced them.
  std::vector<std::pair<const RecoveredShare*, bool>> hidden;
  {
    const MutexLock lock(state_.mutex);
    std::set<ShareKey> seen;
    std::set<std::pair<ShareKey, uint64_t>> replaced;
    for (const RecoveredShare& share : found) {
      const ShareKey key = KeyOf(share);
      if (!share.damage.empty()) {
        damaged.push_back(&share);
      } else if (!state_.shares.Find(key) && !state_.name_locks.IsLocked(key) &&
                 seen.insert(key).second) {
        named.push_back(&share);
      } else if (refuse_taken_names) {
        Fail(Code::kAlreadyExists,
             "bank {} has a share {} of uid {}, and so has another bank. Remove one of the two",
             Quote(catalog.name(share.bank)), Quote(key.name), key.user);
      } else {
        hidden.emplace_back(&share, replaced.contains({key, share.record.version_id}));
      }
      replaced.emplace(key, share.record.replaced_version_id);
    }
    state_.Adopt(catalog);
    for (const RecoveredShare* share : damaged) state_.damaged.emplace(share->label, *share);
    for (const RecoveredShare* share : named) {
      const Shares::Terms terms = TermsOf(*share, catalog.config.banks[share->bank]);
      state_.segments[state_.shares.Restore(terms, share->bank, share->size)] = share->segment;
      state_.last_version = std::max(state_.last_version, terms.version);
    }
  }

  for (const auto& [share, was_replaced] : hidden) {
    if (was_replaced) {
      RemoveOlder(*share);
    } else {
      // Its bank was away when the name was taken, so this may be the only copy of something else.
      spdlog::warn("leaving alone share {} in bank {}: a later one has its name",
                   Quote(share->record.name), Quote(catalog.name(share->bank)));
    }
  }
  for (size_t i = 0; i < std::min(damaged.size(), kMaxDamageLogged); ++i) {
    spdlog::warn("leaving alone {}", damaged[i]->damage);
  }
  if (damaged.size() > kMaxDamageLogged) {
    spdlog::warn("leaving alone {} more files of shares", damaged.size() - kMaxDamageLogged);
  }
  if (!found.empty()) spdlog::info("recovered {} shares", named.size());
}

void Recovery::RecordGroups() {
  const MutexLock recording(recording_groups_);
  std::vector<BankSegment> named;
  {
    const MutexLock lock(state_.mutex);
    for (const auto& [key, id] : state_.shares.names()) named.push_back(state_.Locate(id));
  }
  const auto catalog = state_.catalog();
  for (const BankSegment& share : named) {
    const BankConfig& bank = catalog->config.banks[share.bank];
    if (bank.role != BankRole::kAbsent) share.segment->RecordGroups(bank.AllowedGids());
  }
}

void Recovery::ExpectDeclarations() {
  const MutexLock lock(state_.mutex);
  state_.declarations_due = Clock::now() + kDeclarationWait;
}

void Recovery::Declare(const Identity& client, const v1::DeclareRequest& request) {
  if (std::max(request.declarations_size(), request.kept_version_ids_size()) > kMaxDeclarations) {
    Fail(Code::kInvalidArgument, "one call may declare {} of each. Make several", kMaxDeclarations);
  }
  const Credentials& who = client.credentials;
  const auto catalog = state_.catalog();
  for (const v1::Declaration& declared : request.declarations()) {
    const std::optional<BankId> bank = catalog->Recognise(declared.bank(), declared.kind());
    const bool usable = bank && catalog->access().Admits(who, *bank);
    if (!usable || declared.lease_id() == 0 || declared.size_bytes() == 0 ||
        declared.size_bytes() > catalog->bank(*bank).facts().most_capacity) {
      spdlog::debug("uid {} has {} bytes in bank {}, which are not counted", who.uid,
                    declared.size_bytes(), Quote(declared.bank()));
      continue;
    }
    // An agent counts its own shares.
    if (declared.version_id() != 0 && catalog->bank(*bank).remote_shares() != nullptr) continue;
    RequireParticipant(client, "declare leases");
    std::shared_ptr<Segment> segment = InheritSegment(catalog->bank(*bank), declared.size_bytes());
    const MutexLock lock(state_.mutex);
    Count(client, declared, *bank, segment);
  }
  const MutexLock lock(state_.mutex);
  state_.clients.Get(client.id);  // throws if it has gone
  for (const uint64_t version : request.kept_version_ids()) {
    state_.shares.Readopt(client.id, {who.uid, version});
  }
}

void Recovery::Count(const Identity& client, const v1::Declaration& declared, BankId bank,
                     std::shared_ptr<Segment>& segment) {
  const Credentials& who = client.credentials;
  const LeaseId lease = declared.lease_id();
  if (state_.ledger.Find(client.id, lease) || state_.IsHold(client.id, lease) ||
      state_.lease_locks.IsLocked({client.id, lease}) ||
      state_.ledger.account(bank).leased > kMaxBytes) {
    return;
  }
  state_.RequireRoomToHold(client.id);
  const uint64_t size = declared.size_bytes();
  if (declared.version_id() == 0) {
    const SegmentId id = state_.ledger.Lease({client.id, who.uid}, lease, bank, size);
    state_.segments[id] = std::move(segment);
    return;
  }
  const Shares::VersionId version = {declared.uid(), declared.version_id()};
  std::optional<SegmentId> id = state_.shares.Find(version);
  if (!id) {
    id = state_.shares.RestoreNameless(version, who.uid, bank, size);
    state_.segments[*id] = std::move(segment);
  }
  // A hold can be attached again, so it takes the same right.
  const Shares::Terms& terms = state_.shares.version(*id).terms;
  if ((terms.is_public || terms.key.user == who.uid) && state_.ledger.entry(*id).bank == bank &&
      state_.catalog()->access().Admits(who, bank, terms.former_groups)) {
    state_.shares.Hold(client.id, lease, *id);
  }
}

void Recovery::StopAwaitingPublishers() {
  const MutexLock lock(state_.mutex);
  state_.Reap(state_.shares.StopAwaiting());
}

bool Recovery::HasHolders() const {
  const MutexLock lock(state_.mutex);
  if (Clock::now() < state_.declarations_due) return true;  // they may not have said so yet
  for (const auto& [id, client] : state_.clients.all()) {
    if (state_.CountHeld(id) > 0) return true;
  }
  return false;
}

}  // namespace mtier::daemon
