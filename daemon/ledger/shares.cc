#include "daemon/ledger/shares.h"

#include <utility>

#include "common/failure.h"
#include "common/text.h"

namespace mtier::daemon {

void Shares::Claim(const Terms& terms) {
  size_t count = versions_.size() + claims_.size();
  uint64_t bytes = manifest_bytes_;
  const std::string name = Quote(terms.key.name);
  // A daemon at its limits still lets a version take the place of one that then ends.
  if (const auto earlier = Find(terms.key); earlier && version(*earlier).readers.empty()) {
    --count;
    bytes -= version(*earlier).terms.manifest->size();
  }
  if (count >= limits_.versions) {
    Fail(Code::kOutOfMemory,
         "cannot publish {}: mtierd is at its limit of {} shares. Remove some with mtierctl rm",
         name, limits_.versions);
  }
  if (bytes + terms.manifest->size() > limits_.manifest_bytes) {
    Fail(Code::kOutOfMemory,
         "cannot publish {} with a manifest of {}: all manifests together may take {}, and take "
         "{}. Remove some shares with mtierctl rm",
         name, FormatSize(terms.manifest->size()), FormatSize(limits_.manifest_bytes),
         FormatSize(bytes));
  }
  claims_[terms.key] = terms;
  manifest_bytes_ += terms.manifest->size();
}

void Shares::Abandon(const ShareKey& key) {
  manifest_bytes_ -= claims_.at(key).manifest->size();
  claims_.erase(key);
}

Shares::Ended Shares::Commit(const ShareKey& key, SegmentId segment, ClientId client) {
  Ended ended = Find(key) ? Unpublish(key) : Ended();
  Version& made = versions_[segment];
  made.terms = std::move(claims_.extract(key).mapped());
  names_[key] = segment;
  ids_.emplace(made.terms.id, segment);
  if (made.terms.transient) {
    made.publisher = client;
    publishers_.emplace(client, segment);
  }
  return ended;
}

SegmentId Shares::Restore(const Terms& terms, BankId bank, uint64_t size) {
  const SegmentId segment = ledger_.Restore(terms.key.user, bank, size);
  versions_[segment] = {.terms = terms, .awaits_publisher = terms.transient};
  names_[terms.key] = segment;
  ids_.emplace(terms.id, segment);
  manifest_bytes_ += terms.manifest->size();
  return segment;
}

SegmentId Shares::RestoreNameless(VersionId id, UserId reader, BankId bank, uint64_t size) {
  const SegmentId segment = ledger_.Restore(reader, bank, size);
  // There is nothing to attach, so any reader may be counted with the first.
  versions_[segment].terms = {.key = {reader, ""},
                              .manifest = std::make_shared<std::string>(),
                              .is_public = true,
                              .id = id};
  ids_.emplace(id, segment);
  return segment;
}

void Shares::Readopt(ClientId client, VersionId id) {
  const std::optional<SegmentId> segment = Find(id);
  if (!segment) return;
  Version& kept = versions_.at(*segment);
  if (!kept.terms.transient || kept.publisher || Find(kept.terms.key) != segment) return;
  kept.awaits_publisher = false;
  kept.publisher = client;
  publishers_.emplace(client, *segment);
}

Shares::Ended Shares::StopAwaiting() {
  Ended ended;
  for (auto next = versions_.begin(); next != versions_.end();) {
    auto& [segment, held] = *next++;
    if (std::exchange(held.awaits_publisher, false)) EndIfUnkept(segment, ended);
  }
  return ended;
}

std::optional<SegmentId> Shares::Find(VersionId id) const {
  const auto found = ids_.find(id);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<SegmentId> Shares::Find(const ShareKey& key) const {
  const auto found = names_.find(key);
  return found == names_.end() ? std::nullopt : std::optional(found->second);
}

Shares::Ended Shares::Unpublish(const ShareKey& key) {
  const SegmentId segment = names_.extract(key).mapped();
  DropPublisher(segment);
  Ended ended;
  EndIfUnkept(segment, ended);
  return ended;
}

void Shares::Hold(ClientId client, LeaseId hold, SegmentId segment) {
  holds_[client][hold] = segment;
  ++versions_.at(segment).readers[client];
}

std::optional<SegmentId> Shares::FindHold(ClientId client, LeaseId hold) const {
  const auto held = holds_.find(client);
  if (held == holds_.end()) return std::nullopt;
  const auto found = held->second.find(hold);
  return found == held->second.end() ? std::nullopt : std::optional(found->second);
}

size_t Shares::HoldCount(ClientId client) const {
  const auto held = holds_.find(client);
  return held == holds_.end() ? 0 : held->second.size();
}

Shares::Ended Shares::Release(ClientId client, LeaseId hold) {
  Ended ended;
  const std::optional<SegmentId> segment = FindHold(client, hold);
  if (!segment) return ended;
  holds_[client].erase(hold);
  if (holds_[client].empty()) holds_.erase(client);
  auto& readers = versions_.at(*segment).readers;
  if (--readers[client] == 0) readers.erase(client);
  EndIfUnkept(*segment, ended);
  return ended;
}

Shares::Ended Shares::Disconnect(ClientId client) {
  Ended ended;
  while (holds_.contains(client)) {
    const Ended more = Release(client, holds_[client].begin()->first);
    ended.insert(ended.end(), more.begin(), more.end());
  }
  auto next = publishers_.lower_bound({client, 0});
  while (next != publishers_.end() && next->first == client) {
    const SegmentId segment = (next++)->second;
    DropPublisher(segment);
    EndIfUnkept(segment, ended);
  }
  return ended;
}

bool Shares::Kept(SegmentId segment) const {
  const Version& held = version(segment);
  if (!held.readers.empty() || held.publisher || held.awaits_publisher) return true;
  return !held.terms.transient && Find(held.terms.key) == segment;
}

void Shares::DropPublisher(SegmentId segment) {
  std::optional<ClientId>& publisher = versions_.at(segment).publisher;
  if (publisher) publishers_.erase({*publisher, segment});
  publisher.reset();
  versions_.at(segment).awaits_publisher = false;
}

void Shares::EndIfUnkept(SegmentId segment, Ended& ended) {
  if (Kept(segment)) return;
  const Terms& terms = version(segment).terms;
  if (Find(terms.key) == segment) names_.erase(terms.key);
  if (Find(terms.id) == segment) ids_.erase(terms.id);
  manifest_bytes_ -= terms.manifest->size();
  versions_.erase(segment);
  ledger_.EndShare(segment);
  ended.push_back(segment);
}

bool Shares::Consistent() const {
  std::map<SegmentId, std::map<ClientId, size_t>> readers;
  for (const auto& [client, held] : holds_) {
    for (const auto& [hold, segment] : held) ++readers[segment][client];
  }
  uint64_t bytes = 0;
  size_t named = 0;
  std::set<std::pair<ClientId, SegmentId>> publishers;
  for (const auto& [key, terms] : claims_) bytes += terms.manifest->size();
  for (const auto& [segment, held] : versions_) {
    const Ledger::Entry& entry = ledger_.entry(segment);
    if (entry.state != Ledger::State::kShared || entry.user != held.terms.key.user ||
        !Kept(segment) || readers[segment] != held.readers) {
      return false;
    }
    bytes += held.terms.manifest->size();
    if (Find(held.terms.key) == segment) ++named;
    if (held.publisher) publishers.emplace(*held.publisher, segment);
  }
  return bytes == manifest_bytes_ && named == names_.size() && publishers == publishers_ &&
         readers.size() == versions_.size();
}

}  // namespace mtier::daemon
