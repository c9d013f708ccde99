// The broker's dealings with banks that store shares: finding them at the start, and keeping the
// files in step with the names. Each change is on disk before any caller can see it.
#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/failure.h"
#include "common/text.h"
#include "daemon/service/broker.h"

namespace mtier::daemon {
namespace {

constexpr size_t kMaxDamageLogged = 16;

uint64_t Now() {
  const auto since_1970 = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(since_1970).count();
}

// Of a version that was being replaced from another bank when the daemon ended.
void RemoveOlder(const StoredShare& share) {
  try {
    share.segment->Pin();
    share.segment->Unstore();
  } catch (const Failure& failure) {
    spdlog::warn("an older version of share {} stays: {}", Quote(share.record.name),
                 failure.what());
  }
}

}  // namespace

void Broker::Recover() {
  std::vector<std::pair<BankId, StoredShare>> found;
  for (BankId bank = 0; bank < catalog_.size(); ++bank) {
    for (StoredShare& share : catalog_.bank(bank).Recover()) {
      found.emplace_back(bank, std::move(share));
    }
  }
  std::ranges::sort(found, std::greater(), [](auto& entry) { return entry.second.record.serial; });
  // Nobody is connected yet, so nobody waits for the lock.
  const Lock lock(mutex_);
  for (const auto& [bank, share] : found) {
    const ShareRecord& record = share.record;
    const ShareKey key{record.uid, record.name};
    if (!share.damage.empty()) {
      damaged_.emplace(share.label, Damaged{bank, share});
      if (damaged_.size() <= kMaxDamageLogged) spdlog::warn("leaving alone {}", share.damage);
    } else if (shares_.Find(key)) {
      RemoveOlder(share);
    } else {
      const Shares::Terms terms{key, record.manifest, record.is_public};
      segments_[shares_.Restore(terms, bank, share.size)] = share.segment;
      last_serial_ = std::max(last_serial_, record.serial);
    }
  }
  if (damaged_.size() > kMaxDamageLogged) {
    spdlog::warn("leaving alone {} more files of shares", damaged_.size() - kMaxDamageLogged);
  }
  if (!found.empty()) spdlog::info("recovered {} shares", shares_.names().size());
}

const Broker::Damaged* Broker::FindDamaged(const ShareKey& key) const {
  if (damaged_.empty()) return nullptr;
  const auto found = damaged_.find(StoredLabel(key.user, key.name));
  return found == damaged_.end() ? nullptr : &found->second;
}

Broker::Versions Broker::VersionsOf(const ShareKey& key) const {
  Versions versions;
  if (const std::optional<SegmentId> id = shares_.Find(key)) versions.push_back(segments_.at(*id));
  const auto [first, last] = damaged_.equal_range(StoredLabel(key.user, key.name));
  for (auto entry = first; entry != last; ++entry) versions.push_back(entry->second.file.segment);
  return versions;
}

void Broker::Store(Lock& lock, const Shares::Terms& terms, ClientId client, LeaseId lease) {
  // What is stored cannot be taken back, so the client's death must no longer end the segment.
  const SegmentId id = ledger_.Share(client, lease);
  if (terms.transient) return;
  const std::shared_ptr<Segment> segment = segments_.at(id);
  last_serial_ = std::max(last_serial_ + 1, Now());
  const ShareRecord record{terms.key.user, terms.key.name, terms.manifest, terms.is_public,
                           last_serial_};
  storing_.emplace(client, lease);
  lock.unlock();
  try {
    segment->Store(record);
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
  if (problem.empty()) damaged_.erase(StoredLabel(key.user, key.name));
  return problem;
}

}  // namespace mtier::daemon
