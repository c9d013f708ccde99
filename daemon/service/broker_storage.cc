// The broker's dealings with what stores shares, a disk bank or systemd: finding them at the start,
// and keeping them in step with the names. Each change is stored before any caller can see it.
#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/failure.h"
#include "common/text.h"
#include "daemon/banks/disk/disk_bank.h"
#include "daemon/banks/disk/share_file.h"
#include "daemon/banks/gpu/offline_bank.h"
#include "daemon/banks/inherited.h"
#include "daemon/service/broker.h"

namespace mtier::daemon {
namespace {

constexpr size_t kMaxDamageLogged = 16;
// Records count nanoseconds, and versions microseconds.
constexpr uint64_t kSerialsPerVersion = 1000;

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

void Broker::Recover() {
  // Nobody is connected yet, so nobody waits for the lock.
  const Lock lock(mutex_);
  AddUnlistedDefault();
  Recovered found;
  for (BankId bank = 0; bank < catalog_.size(); ++bank) {
    for (StoredShare& share : catalog_.bank(bank).Recover())
      found.push_back({bank, std::move(share)});
  }
  for (auto& [label, exported, place] : store_.TakeFound()) {
    const BankId bank = BankFor(label);
    try {
      auto segment = InheritSegment(catalog_.bank(bank), label.size, label.handle_type, exported);
      found.push_back(
          {bank,
           {.segment = store_.Resume(std::move(segment), std::move(place), label.record),
            .record = label.record,
            .size = label.size},
           label.transient});
    } catch (const Failure& failure) {
      spdlog::warn("leaving alone share {} in systemd's descriptor store: {}",
                   Quote(label.record.name), failure.what());
    }
    exported.Reset();
  }
  Restore(found);
  for (const auto& [key, segment] : shares_.names()) RecordGroups(segment);
}

BankId Broker::AddRetired(BankConfig config, std::shared_ptr<Bank> bank) {
  Catalog::Revision next = catalog_.revision();
  next.config.banks.push_back(std::move(config));
  next.slots.push_back({.bank = std::move(bank), .retired = true});
  Adopt(std::move(next));
  return catalog_.size() - 1;
}

void Broker::AddUnlistedDefault() {
  const std::optional<BankConfig>& unlisted = catalog_.revision().config.unlisted_default;
  if (!unlisted) return;
  const std::string path = unlisted->settings.Get("path", "").Text();
  if (!HoldsShares(path)) return;
  try {
    const std::shared_ptr<Bank> bank = OpenDiskBank(unlisted->settings, unlisted->role);
    bank->Start();
    spdlog::warn(
        "the default disk bank is not among the banks listed, but has shares in {}. They are in "
        "retired bank {} until they are removed",
        Quote(path), AddRetired(*unlisted, bank));
  } catch (const Failure& failure) {
    spdlog::warn("the default disk bank's shares in {} are out of reach: {}", Quote(path),
                 failure.what());
  }
}

// One is made if the configuration no longer has it.
BankId Broker::BankFor(const DescriptorStore::Label& label) {
  for (BankId id = 0; id < catalog_.size(); ++id) {
    const BankFacts& facts = catalog_.bank(id).facts();
    if (facts.kind != label.kind || Lower(catalog_.name(id)) != Lower(label.record.bank)) continue;
    // BringOnline checks this once the GPU can be asked.
    if (OfflineGpuBank* offline = catalog_.offline_gpu(id); offline && facts.gpu_uuid.empty()) {
      offline->SetGpu(label.gpu_uuid);
    }
    if (facts.gpu_uuid == label.gpu_uuid) return id;
  }
  return AddRetired({.name = label.record.bank, .settings = Table(), .role = BankRole::kAbsent},
                    NewAbsentBank(label.kind, label.handle_type, label.gpu_uuid));
}

void Broker::Restore(Recovered& found) {
  std::ranges::sort(found, std::greater(), [](auto& entry) { return entry.share.record.serial; });
  size_t restored = 0;
  std::set<std::pair<ShareKey, uint64_t>> replaced;
  for (const Stored& stored : found) {
    const StoredShare& share = stored.share;
    const ShareRecord& record = share.record;
    const ShareKey key{record.uid, record.name};
    if (!share.damage.empty()) {
      damaged_.emplace(share.label, stored);
      if (damaged_.size() <= kMaxDamageLogged) spdlog::warn("leaving alone {}", share.damage);
    } else if (!shares_.Find(key) && !shares_.Claimed(key)) {
      const BankConfig& bank = catalog_.config(stored.bank);
      const bool same_bank =
          bank.role != BankRole::kAbsent && Lower(bank.name) == Lower(record.bank);
      const Shares::Terms terms{key,
                                record.manifest,
                                record.is_public,
                                stored.transient,
                                {record.uid, record.version_id},
                                std::max<uint64_t>(record.serial / kSerialsPerVersion, 1),
                                same_bank ? Gids() : record.allow_groups};
      segments_[shares_.Restore(terms, stored.bank, share.size)] = share.segment;
      last_version_ = std::max(last_version_, terms.version);
      ++restored;
    } else if (replaced.contains({key, record.version_id})) {
      RemoveOlder(share);
    } else {
      // Its bank was away when the name was taken, so this may be the only copy of something else.
      spdlog::warn("leaving alone share {} in bank {}: a later one has its name", Quote(key.name),
                   Quote(catalog_.name(stored.bank)));
    }
    replaced.emplace(key, record.replaced_version_id);
  }
  if (damaged_.size() > kMaxDamageLogged) {
    spdlog::warn("leaving alone {} more files of shares", damaged_.size() - kMaxDamageLogged);
  }
  if (!found.empty()) spdlog::info("recovered {} shares", restored);
}

void Broker::RecordGroups(SegmentId segment) {
  const BankConfig& bank = catalog_.config(ledger_.entry(segment).bank);
  if (bank.role != BankRole::kAbsent) segments_.at(segment)->RecordGroups(bank.AllowedGids());
}

const Broker::Stored* Broker::FindDamaged(const ShareKey& key) const {
  if (damaged_.empty()) return nullptr;
  const auto found = damaged_.find(ShareFileName(key.user, key.name));
  return found == damaged_.end() ? nullptr : &found->second;
}

Broker::Versions Broker::VersionsOf(const ShareKey& key) const {
  Versions versions;
  if (const std::optional<SegmentId> id = shares_.Find(key)) versions.push_back(segments_.at(*id));
  const auto [first, last] = damaged_.equal_range(ShareFileName(key.user, key.name));
  for (auto entry = first; entry != last; ++entry) versions.push_back(entry->second.share.segment);
  return versions;
}

void Broker::Store(Lock& lock, const Shares::Terms& terms, ClientId client, LeaseId lease) {
  // What is stored cannot be taken back, so the client's death must no longer end the segment.
  const SegmentId id = ledger_.Share(client, lease);
  const Ledger::Entry entry = ledger_.entry(id);
  const BankFacts& facts = catalog_.bank(entry.bank).facts();
  std::shared_ptr<Segment> segment = segments_.at(id);
  const std::optional<SegmentId> earlier = shares_.Find(terms.key);
  const ShareRecord record{
      .uid = terms.key.user,
      .name = terms.key.name,
      .manifest = terms.manifest,
      .is_public = terms.is_public,
      .serial = terms.version * kSerialsPerVersion,
      .version_id = terms.id.second,
      .replaced_version_id = earlier ? shares_.version(*earlier).terms.id.second : 0,
      .bank = catalog_.name(entry.bank),
      .allow_groups = catalog_.config(entry.bank).AllowedGids()};
  const bool on_disk =
      facts.kind == v1::BANK_KIND_DISK && !terms.transient && !temporary_.contains(id);
  storing_.emplace(client, lease);
  lock.unlock();
  try {
    if (on_disk) {
      segment->Store(record);
    } else {
      segment = store_.Keep(segment, facts, {record, entry.size, terms.transient});
    }
  } catch (...) {
    lock.lock();
    if (storing_.erase({client, lease}) > 0 && roster_.members().contains(client)) {
      ledger_.Unshare(id, client, lease);
    } else {
      ledger_.EndShare(id);
      Reap({id});
    }
    throw;
  }
  lock.lock();
  segments_[id] = std::move(segment);
  storing_.erase({client, lease});
}

std::string Broker::Unstore(Lock& lock, const ShareKey& key, const Versions& versions) {
  std::string problem;
  lock.unlock();
  for (const std::shared_ptr<Segment>& version : versions) {
    try {
      version->Unstore();
    } catch (const std::exception& error) {
      problem = error.what();
    }
  }
  lock.lock();
  if (problem.empty()) damaged_.erase(ShareFileName(key.user, key.name));
  return problem;
}

}  // namespace mtier::daemon
