#include "daemon/ledger/ledger.h"

#include <algorithm>

#include "common/sizes.h"

namespace mtier::daemon {
namespace {

// The unused end of a segment is closed to other clients, so a grant above the least stays under
// these parts of the bank and of the room left in it.
constexpr uint64_t kCapacityPart = 8;
constexpr uint64_t kAvailablePart = 2;
// Rounding up to the granularity should waste under this share of a segment. To get there a grant
// may grow, up to the other part of the bank.
constexpr double kSmallWaste = 1.0 / 32;
constexpr uint64_t kStretchedCapacityPart = 4;
// A bank filled with equal pieces, of up to this part of it, is nine tenths payload. A grant grows
// as far as that takes. The waste falls short of a tenth by what the client's alignment may add.
constexpr uint64_t kLargestPiecePart = 16;
constexpr double kMostWaste = 0.096;

double Ratio(uint64_t part, uint64_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

}  // namespace

uint64_t Ledger::Account::ceiling() const { return std::min({capacity, client_quota, user_quota}); }

Ledger::Room Ledger::Account::RoomFor(const Usage& usage) const {
  return {.bank = available(),
          .client = client_quota - std::min(client_quota, usage.client),
          .user = user_quota - std::min(user_quota, usage.user)};
}

BankId Ledger::AddBank(const Limits& limits, uint64_t granularity) {
  accounts_.push_back({limits, granularity});
  holders_.emplace_back();
  users_.emplace_back();
  return static_cast<BankId>(accounts_.size() - 1);
}

void Ledger::SetLimits(BankId bank, const Limits& limits) {
  static_cast<Limits&>(accounts_.at(bank)) = limits;
}

Ledger::Usage Ledger::UsageOf(Tenant tenant, BankId bank) const {
  Usage usage;
  if (const auto found = holders_.at(bank).find(tenant.client); found != holders_[bank].end()) {
    usage.client = found->second;
  }
  if (const auto found = users_[bank].find(tenant.user); found != users_[bank].end()) {
    usage.user = found->second.all;
    usage.user_shared = found->second.shared;
  }
  return usage;
}

std::map<UserId, uint64_t> Ledger::BytesByUser(BankId bank) const {
  std::map<UserId, uint64_t> bytes;
  for (const auto& [user, held] : users_.at(bank)) bytes[user] = held.all;
  return bytes;
}

uint64_t Ledger::SizeGrant(Tenant tenant, BankId bank, uint64_t least, uint64_t preferred) const {
  const Account& account = accounts_.at(bank);
  const uint64_t unit = account.granularity;
  // To its tenant a quota is a smaller bank, and is filled as well as one.
  const uint64_t capacity = account.ceiling();
  const Room left = account.RoomFor(UsageOf(tenant, bank));
  const uint64_t room = RoundDown(std::min({left.bank, left.client, left.user}), unit);
  if (least > room) return 0;
  const auto fit = [&](uint64_t bytes) { return RoundUp(RoundDown(bytes, least), unit); };
  const auto waste = [&](uint64_t size) { return Ratio(size % least, size); };

  const uint64_t budget = std::min({preferred, capacity / kCapacityPart, room / kAvailablePart});
  uint64_t best = fit(std::max(least, RoundDown(budget, unit)));
  if (preferred < least) return best;

  // Up to one piece's worth is lost at the end of the bank; the segments may waste the rest.
  const bool promised = least <= RoundUp(capacity / kLargestPiecePart, unit);
  const double tolerable =
      promised ? std::max(kSmallWaste, kMostWaste - Ratio(least, capacity)) : 1;
  const uint64_t modest = preferred > least ? capacity / kStretchedCapacityPart : 0;
  for (uint64_t size = best; waste(best) > kSmallWaste;) {
    size = fit(RoundDown(size, least) + least);
    if (size > std::min(modest, room) && waste(best) <= tolerable) break;
    if (size > room) return fit(room);
    if (waste(size) < waste(best)) best = size;
  }
  return best;
}

SegmentId Ledger::Lease(Tenant tenant, LeaseId lease, BankId bank, uint64_t size) {
  const SegmentId segment = ++last_segment_;
  entries_[segment] = {.bank = bank, .user = tenant.user, .size = size};
  leases_[tenant.client][lease] = segment;
  holders_.at(bank)[tenant.client] += size;
  users_[bank][tenant.user].all += size;
  Account& account = accounts_.at(bank);
  ++account.leases;
  account.leased += size;
  account.peak = std::max(account.peak, account.leased);
  return segment;
}

std::optional<SegmentId> Ledger::Find(ClientId client, LeaseId lease) const {
  const auto held = leases_.find(client);
  if (held == leases_.end()) return std::nullopt;
  const auto found = held->second.find(lease);
  return found == held->second.end() ? std::nullopt : std::optional(found->second);
}

std::vector<LeaseId> Ledger::LeasesOf(ClientId client) const {
  std::vector<LeaseId> ids;
  if (const auto held = leases_.find(client); held != leases_.end()) {
    for (const auto& [lease, segment] : held->second) ids.push_back(lease);
  }
  return ids;
}

size_t Ledger::LeaseCount(ClientId client) const {
  const auto held = leases_.find(client);
  return held == leases_.end() ? 0 : held->second.size();
}

Ledger::Entry& Ledger::TakeFromClient(ClientId client, LeaseId lease) {
  Entry& entry = entries_.at(leases_.at(client).at(lease));
  --accounts_[entry.bank].leases;
  leases_[client].erase(lease);
  if (leases_[client].empty()) leases_.erase(client);
  if ((holders_[entry.bank][client] -= entry.size) == 0) holders_[entry.bank].erase(client);
  return entry;
}

SegmentId Ledger::Share(ClientId client, LeaseId lease) {
  const SegmentId segment = leases_.at(client).at(lease);
  Entry& entry = TakeFromClient(client, lease);
  entry.state = State::kShared;
  accounts_[entry.bank].shared += entry.size;
  users_[entry.bank][entry.user].shared += entry.size;
  return segment;
}

void Ledger::Unshare(SegmentId segment, ClientId client, LeaseId lease) {
  Entry& entry = entries_.at(segment);
  entry.state = State::kLeased;
  ++accounts_[entry.bank].leases;
  accounts_[entry.bank].shared -= entry.size;
  users_[entry.bank][entry.user].shared -= entry.size;
  leases_[client][lease] = segment;
  holders_[entry.bank][client] += entry.size;
}

SegmentId Ledger::Restore(UserId user, BankId bank, uint64_t size) {
  // No client uses the lease id 0.
  Lease({.user = user}, 0, bank, size);
  return Share(0, 0);
}

void Ledger::EndShare(SegmentId segment) {
  Entry& entry = entries_.at(segment);
  entry.state = State::kEnding;
  accounts_[entry.bank].shared -= entry.size;
  accounts_[entry.bank].ending += entry.size;
  users_[entry.bank][entry.user].shared -= entry.size;
}

std::optional<SegmentId> Ledger::End(ClientId client, LeaseId lease) {
  const std::optional<SegmentId> segment = Find(client, lease);
  if (!segment) return std::nullopt;
  Entry& entry = TakeFromClient(client, lease);
  entry.state = State::kEnding;
  accounts_[entry.bank].ending += entry.size;
  return segment;
}

void Ledger::Linger(SegmentId segment) {
  Entry& entry = entries_.at(segment);
  if (entry.state != State::kEnding) return;
  entry.state = State::kLingering;
  accounts_[entry.bank].ending -= entry.size;
  accounts_[entry.bank].lingering += entry.size;
}

void Ledger::Free(SegmentId segment) {
  const Entry& entry = entries_.at(segment);
  Account& account = accounts_[entry.bank];
  (entry.state == State::kEnding ? account.ending : account.lingering) -= entry.size;
  account.leased -= entry.size;
  if ((users_[entry.bank][entry.user].all -= entry.size) == 0) users_[entry.bank].erase(entry.user);
  entries_.erase(segment);
}

bool Ledger::Consistent() const {
  std::vector<Account> counted(accounts_.size());
  std::vector<std::map<UserId, UserBytes>> users(accounts_.size());
  size_t leased_entries = 0;
  for (const auto& [segment, entry] : entries_) {
    counted[entry.bank].leased += entry.size;
    users[entry.bank][entry.user].all += entry.size;
    if (entry.state == State::kShared) {
      counted[entry.bank].shared += entry.size;
      users[entry.bank][entry.user].shared += entry.size;
    }
    if (entry.state == State::kLeased) ++leased_entries;
    if (entry.state == State::kEnding) counted[entry.bank].ending += entry.size;
    if (entry.state == State::kLingering) counted[entry.bank].lingering += entry.size;
  }
  std::vector<std::map<ClientId, uint64_t>> holders(accounts_.size());
  for (const auto& [client, held] : leases_) {
    for (const auto& [lease, segment] : held) {
      holders[entry(segment).bank][client] += entry(segment).size;
      ++counted[entry(segment).bank].leases;
      --leased_entries;
    }
  }
  const auto agree = [](const Account& a, const Account& b) {
    return a.leased == b.leased && a.ending == b.ending && a.lingering == b.lingering &&
           a.shared == b.shared && a.leases == b.leases && a.leased <= a.peak;
  };
  return leased_entries == 0 && holders == holders_ && users == users_ &&
         std::equal(accounts_.begin(), accounts_.end(), counted.begin(), agree);
}

}  // namespace mtier::daemon
