// The arena's knowledge of banks: what a name means, and which pool holds a bank's segments.
#include <algorithm>

#include "client/arena/arena.h"
#include "common/checksums.h"

namespace mtier::client {
namespace {

constexpr size_t kMaxRoutes = 256;

// For a drive's sake, and so that damage to a page is damage to one block.
uint64_t AlignmentIn(const Supplier::Bank& bank) {
  return bank.addressable ? Heap::kAlignment : kPageBytes;
}

}  // namespace

bool Arena::IsSame(const Supplier::Bank& one, const Supplier::Bank& other) {
  return one.kind == other.kind && Lower(one.name) == Lower(other.name);
}

const Arena::Chain* Arena::KnownChain(std::string_view text, int device) const {
  for (const Route& route : routes_) {
    if (route.device == device && route.text == text) return &route.chain;
  }
  return nullptr;
}

Arena::Chain Arena::FetchChain(std::string_view text, int device, uint64_t epoch) {
  AbandonLost();
  Lock lock(mutex_);
  if (epoch > routes_epoch_ || routes_.size() >= kMaxRoutes) routes_.clear();
  routes_epoch_ = std::max(routes_epoch_, epoch);
  if (const Chain* known = KnownChain(text, device)) return *known;
  lock.unlock();
  const std::vector<Supplier::Bank> banks = supplier_.FindBank(text, device);
  lock.lock();
  Chain chain;
  for (const Supplier::Bank& bank : banks) {
    Pool& pool = PoolOf(bank);
    // A retired bank and its successor have one name, and so one pool.
    if (pool.bank.id != bank.id) routes_.clear();
    pool.bank = bank;
    chain.push_back(&pool);
  }
  if (epoch == routes_epoch_) routes_.push_back({std::string(text), device, chain});
  return chain;
}

// Segments outlive a restart of the daemon, and go on serving the bank of the same name.
Arena::Pool& Arena::PoolOf(const Supplier::Bank& bank) {
  const auto latest = std::find_if(pools_.rbegin(), pools_.rend(),
                                   [&](const Pool& known) { return IsSame(known.bank, bank); });
  const Pool* const earlier = latest == pools_.rend() ? nullptr : &*latest;
  if (earlier != nullptr && !earlier->abandoned) return *latest;
  Pool& pool = pools_.emplace_back(blocks_.AddPool(AlignmentIn(bank)), limits_.wiring);
  if (earlier != nullptr) pool.limits.CopyFrom(earlier->limits);
  pool.bank = bank;
  return pool;
}

void Arena::AbandonLost() {
  const Lock lock(mutex_);
  for (Pool& pool : pools_) {
    if (pool.abandoned || !blocks_.HasLost(pool.index)) continue;
    pool.abandoned = true;
    routes_.clear();
  }
}

void Arena::Renumber(const std::vector<Supplier::Bank>& banks, uint64_t epoch) {
  const Lock lock(mutex_);
  renumbered_in_ = epoch;
  for (Pool& pool : pools_) {
    const auto now =
        std::ranges::find_if(banks, [&](auto& bank) { return IsSame(pool.bank, bank); });
    pool.unlisted = now == banks.end();
    // No daemon would count what it went on to cache.
    if (pool.unlisted && !std::exchange(pool.abandoned, true)) routes_.clear();
    if (pool.unlisted || now->id == pool.bank.id) continue;
    const std::string number = std::to_string(std::exchange(pool.bank.id, now->id));
    std::erase_if(routes_, [&](const Route& route) { return route.text == number; });
  }
}

void Arena::ForgetRoutes() {
  const Lock lock(mutex_);
  routes_.clear();
}

}  // namespace mtier::client
