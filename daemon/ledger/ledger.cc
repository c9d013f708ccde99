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

double Share(uint64_t part, uint64_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

}  // namespace

BankId Ledger::AddBank(uint64_t capacity, uint64_t granularity) {
  accounts_.push_back({.capacity = capacity, .granularity = granularity});
  holders_.emplace_back();
  return static_cast<BankId>(accounts_.size() - 1);
}

uint64_t Ledger::SizeGrant(BankId bank, uint64_t least, uint64_t preferred) const {
  const Account& account = accounts_.at(bank);
  const uint64_t unit = account.granularity;
  const uint64_t room = RoundDown(account.available(), unit);
  if (least > room) return 0;
  const auto fit = [&](uint64_t bytes) { return RoundUp(RoundDown(bytes, least), unit); };
  const auto waste = [&](uint64_t size) { return Share(size % least, size); };

  const uint64_t budget =
      std::min({preferred, account.capacity / kCapacityPart, room / kAvailablePart});
  uint64_t best = fit(std::max(least, RoundDown(budget, unit)));
  if (preferred < least) return best;

  // Up to one piece's worth is lost at the end of the bank; the segments may waste the rest.
  const bool promised = least <= RoundUp(account.capacity / kLargestPiecePart, unit);
  const double tolerable =
      promised ? std::max(kSmallWaste, kMostWaste - Share(least, account.capacity)) : 1;
  const uint64_t modest = preferred > least ? account.capacity / kStretchedCapacityPart : 0;
  for (uint64_t size = best; waste(best) > kSmallWaste;) {
    size = fit(RoundDown(size, least) + least);
    if (size > std::min(modest, room) && waste(best) <= tolerable) break;
    if (size > room) return fit(room);
    if (waste(size) < waste(best)) best = size;
  }
  return best;
}

SegmentId Ledger::Lease(ClientId client, LeaseId lease, BankId bank, uint64_t size) {
  const SegmentId segment = ++last_segment_;
  entries_[segment] = {.bank = bank, .size = size};
  leases_[client][lease] = segment;
  holders_.at(bank)[client] += size;
  Account& account = accounts_.at(bank);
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

std::optional<SegmentId> Ledger::End(ClientId client, LeaseId lease) {
  const std::optional<SegmentId> segment = Find(client, lease);
  if (!segment) return std::nullopt;
  leases_[client].erase(lease);
  if (leases_[client].empty()) leases_.erase(client);

  Entry& entry = entries_.at(*segment);
  entry.state = State::kEnding;
  accounts_[entry.bank].ending += entry.size;
  if ((holders_[entry.bank][client] -= entry.size) == 0) holders_[entry.bank].erase(client);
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
  entries_.erase(segment);
}

bool Ledger::Consistent() const {
  std::vector<Account> counted(accounts_.size());
  size_t leased_entries = 0;
  for (const auto& [segment, entry] : entries_) {
    counted[entry.bank].leased += entry.size;
    if (entry.state == State::kLeased) ++leased_entries;
    if (entry.state == State::kEnding) counted[entry.bank].ending += entry.size;
    if (entry.state == State::kLingering) counted[entry.bank].lingering += entry.size;
  }
  std::vector<std::map<ClientId, uint64_t>> holders(accounts_.size());
  for (const auto& [client, held] : leases_) {
    for (const auto& [lease, segment] : held) {
      holders[entry(segment).bank][client] += entry(segment).size;
      --leased_entries;
    }
  }
  const auto agree = [](const Account& a, const Account& b) {
    return a.leased == b.leased && a.ending == b.ending && a.lingering == b.lingering &&
           a.leased <= a.peak;
  };
  return leased_entries == 0 && holders == holders_ &&
         std::equal(accounts_.begin(), accounts_.end(), counted.begin(), agree);
}

}  // namespace mtier::daemon
