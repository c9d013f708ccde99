#include "tests/simulation/node.h"

#include <algorithm>

#include "common/sizes.h"
#include "tests/simulation/world.h"

namespace mtier::simulation {
namespace {

using daemon::Ledger;
using daemon::Shares;

constexpr std::array<uint64_t, kBanks.size()> kGranularity = {2 * kMiB, 4 * kKiB, 4 * kKiB};

Ledger::Limits AnyLimits() {
  const auto any = [] { return (4 + world.Below(60)) * 2 * kMiB; };
  return {any(), world.OneIn(4) ? any() : Ledger::kNoQuota,
          world.OneIn(4) ? any() : Ledger::kNoQuota};
}

Shares::Terms TermsOf(const daemon::ShareKey& key, uint64_t version, bool transient) {
  Shares::Terms terms = {.transient = transient, .id = {key.user, version}};
  terms.key = key;
  terms.manifest = std::make_shared<std::string>(version % 9, 'm');
  return terms;
}

}  // namespace

void Node::Start() {
  ++world.events["starts"];
  ++boot_;
  run_ = std::make_unique<Run>();
  first_number_ = world.Below(kBanks.size());
  for (BankId id = 0; id < kBanks.size(); ++id) {
    run_->ledger.AddBank(limits_[PlaceOf(id)] = AnyLimits(), kGranularity[PlaceOf(id)]);
  }
  const bool stored = world.OneIn(2);
  std::erase_if(versions_, [&](const auto& entry) { return !stored || !entry.second.named; });
  for (auto& [id, version] : versions_) {
    version.publisher = 0;
    version.awaited = version.transient;
    run_->shares.Restore(TermsOf(version.key, id, version.transient),
                         NumberOf(version.holding.bank), version.holding.size);
    ++world.events["shares restored"];
  }
}

ClientId Node::Connect(UserId user, std::function<void(BankId)> trim) {
  run_->clients[++last_id_] = {user, std::move(trim)};
  return last_id_;
}

void Node::Disconnect(ClientId client) {
  for (const LeaseId lease : run_->ledger.LeasesOf(client))
    Note({*run_->ledger.End(client, lease)});
  Note(run_->shares.Disconnect(client));
  run_->clients.erase(client);
  DropUnkept();
  Require(run_->ledger.LeaseCount(client) + run_->shares.HoldCount(client) == 0,
          "a dead client ends at zero");
}

void Node::Declare(ClientId client, LeaseId lease, const Holding& holding) {
  Client& own = run_->clients.at(client);
  const BankId bank = NumberOf(holding.bank);
  ++world.events["declarations"];
  own.holdings[lease] = holding;
  if (holding.version == 0) {
    run_->ledger.Lease({client, own.user}, lease, bank, holding.size);
    return;
  }
  versions_.try_emplace(holding.version, Version{{own.user, ""}, holding, false});
  const Shares::VersionId id = {own.user, holding.version};
  const std::optional<daemon::SegmentId> known = run_->shares.Find(id);
  run_->shares.Hold(
      client, lease,
      known ? *known : run_->shares.RestoreNameless(id, own.user, bank, holding.size));
}

void Node::Readopt(ClientId client, uint64_t version) {
  run_->shares.Readopt(client, {run_->clients.at(client).user, version});
  const auto found = versions_.find(version);
  if (found == versions_.end() || !found->second.named) return;
  found->second.publisher = client;
  found->second.awaited = false;
}

std::optional<Holding> Node::Lease(ClientId client, LeaseId lease, Place bank, uint64_t least,
                                   uint64_t preferred) {
  Ledger& ledger = run_->ledger;
  if (const auto earlier = ledger.Find(client, lease)) {
    return Holding{PlaceOf(ledger.entry(*earlier).bank), ledger.entry(*earlier).size};
  }
  const daemon::Tenant tenant = {client, run_->clients.at(client).user};
  const BankId id = NumberOf(bank);
  if (ledger.SizeGrant(tenant, id, least, preferred) == 0) {
    ++world.events["reclaims"];
    // A copy, since they release as they are asked.
    for (const auto& [holder, bytes] : std::map(ledger.holders(id))) {
      run_->clients.at(holder).trim(id);
    }
    for (const auto& [segment, ended] : std::map(run_->ended)) {
      if (!ended.lingers) Free(segment);
    }
  }
  const uint64_t size = ledger.SizeGrant(tenant, id, least, preferred);
  Require(size > 0 || !Fits(bank, tenant, RoundUp(least, kGranularity[bank])),
          "a bank with room grants");
  if (size == 0) return std::nullopt;
  Require(size >= least && size % kGranularity[bank] == 0, "a grant is what was asked for");
  Require(Fits(bank, tenant, size), "no grant passes a size or a quota");
  ledger.Lease(tenant, lease, id, size);
  ++world.events["leases"];
  return run_->clients.at(client).holdings[lease] = {bank, size};
}

void Node::Release(ClientId client, LeaseId lease) {
  if (const auto segment = run_->ledger.End(client, lease)) Note({*segment});
  Note(run_->shares.Release(client, lease));
  run_->clients.at(client).holdings.erase(lease);
  DropUnkept();
}

uint64_t Node::Publish(ClientId client, LeaseId lease, const std::string& name, bool transient) {
  Client& own = run_->clients.at(client);
  const daemon::ShareKey key = {own.user, name};
  const uint64_t version = ++last_id_;
  run_->shares.Claim(TermsOf(key, version, transient));
  if (world.OneIn(8)) {  // it cannot be stored at first
    run_->ledger.Unshare(run_->ledger.Share(client, lease), client, lease);
    run_->shares.Abandon(key);
    run_->shares.Claim(TermsOf(key, version, transient));
  }
  Note(run_->shares.Commit(key, run_->ledger.Share(client, lease), client));
  Unname(key);
  Holding holding = own.holdings.extract(lease).mapped();
  holding.version = version;
  versions_[version] = {key, holding, true, transient, false, client};
  DropUnkept();
  ++world.events["shares"];
  return version;
}

std::optional<Holding> Node::Attach(ClientId client, LeaseId lease, const std::string& name) {
  Client& own = run_->clients.at(client);
  const auto segment = run_->shares.Find(daemon::ShareKey{own.user, name});
  if (!segment) return std::nullopt;
  run_->shares.Hold(client, lease, *segment);
  ++world.events["attachments"];
  return own.holdings[lease] = versions_.at(run_->shares.version(*segment).terms.id.second).holding;
}

void Node::Unpublish(UserId user, const std::string& name) {
  const daemon::ShareKey key = {user, name};
  if (run_->shares.Find(key)) Note(run_->shares.Unpublish(key));
  Unname(key);
  DropUnkept();
}

void Node::Resize() {
  const Place bank = world.Below(kBanks.size());
  run_->ledger.SetLimits(NumberOf(bank), limits_[bank] = AnyLimits());
}

void Node::StopAwaiting() {
  Note(run_->shares.StopAwaiting());
  for (auto& [id, version] : versions_) version.awaited = false;
  DropUnkept();
}

void Node::Reap() {
  if (run_->ended.empty()) return;
  auto& [segment, ended] =
      *std::next(run_->ended.begin(), static_cast<long>(world.Below(run_->ended.size())));
  if (!world.OneIn(8)) return Free(segment);
  run_->ledger.Linger(segment);
  ended.lingers = true;
}

void Node::Drain() {
  while (!run_->shares.names().empty()) {
    const daemon::ShareKey key = run_->shares.names().begin()->first;
    Unpublish(key.user, key.name);
  }
  while (!run_->ended.empty()) Reap();
  Check();
  for (BankId id = 0; id < kBanks.size(); ++id) {
    Require(run_->ledger.account(id).leased == 0, "all ends at zero");
  }
}

void Node::Check() const {
  const Ledger& ledger = run_->ledger;
  Require(ledger.Consistent() && run_->shares.Consistent(), "bytes add up");
  for (Place bank = 0; bank < kBanks.size(); ++bank) {
    const Ledger::Account& account = ledger.account(NumberOf(bank));
    const Count count = CountIn(bank, {});
    Require(account.leased == count.all && account.shared == count.shared &&
                account.ending + account.lingering == count.ended,
            "bytes add up");
  }
  size_t named = 0;
  for (const auto& [id, version] : versions_) {
    const auto segment = run_->shares.Find(Shares::VersionId{version.key.user, id});
    Require(segment && (run_->shares.Find(version.key) == segment) == version.named,
            "a share lasts as long as it is kept, and a name means its latest version");
    named += version.named ? 1 : 0;
  }
  Require(run_->shares.names().size() == named, "no name outlasts its share");
}

Node::Count Node::CountIn(Place bank, daemon::Tenant tenant) const {
  Count count;
  const auto add = [&](Place where, UserId user, uint64_t size) {
    const uint64_t bytes = where == bank ? size : 0;
    count.all += bytes;
    if (user == tenant.user) count.user += bytes;
    return bytes;
  };
  for (const auto& [id, client] : run_->clients) {
    for (const auto& [lease, held] : client.holdings) {
      const uint64_t bytes = held.version == 0 ? add(held.bank, client.user, held.size) : 0;
      if (id == tenant.client) count.client += bytes;
    }
  }
  for (const auto& [id, version] : versions_) {
    count.shared += add(version.holding.bank, version.key.user, version.holding.size);
  }
  for (const auto& [id, ended] : run_->ended)
    count.ended += add(ended.bank, ended.user, ended.size);
  return count;
}

bool Node::Fits(Place bank, daemon::Tenant tenant, uint64_t size) const {
  const Count count = CountIn(bank, tenant);
  const Ledger::Limits& limits = limits_[bank];
  return count.all + size <= limits.capacity && count.client + size <= limits.client_quota &&
         count.user + size <= limits.user_quota;
}

void Node::Note(const Shares::Ended& ended) {
  for (const daemon::SegmentId segment : ended) {
    const Ledger::Entry& entry = run_->ledger.entry(segment);
    run_->ended[segment] = {entry.user, PlaceOf(entry.bank), entry.size};
  }
}

void Node::Free(daemon::SegmentId segment) {
  run_->ledger.Free(segment);
  run_->ended.erase(segment);
}

void Node::Unname(const daemon::ShareKey& key) {
  for (auto& [id, version] : versions_) version.named &= version.key != key;
}

void Node::DropUnkept() {
  std::set<uint64_t> read;
  for (const auto& [id, client] : run_->clients) {
    for (const auto& [lease, held] : client.holdings) read.insert(held.version);
  }
  std::erase_if(versions_, [&](const auto& entry) {
    const Version& version = entry.second;
    const bool wanted =
        !version.transient || version.awaited || run_->clients.contains(version.publisher);
    return !(version.named && wanted) && !read.contains(entry.first);
  });
}

}  // namespace mtier::simulation
