#include "client/arena/bank_table.h"

#include <algorithm>

namespace mtier::client {
namespace {

constexpr size_t kMaxRoutes = 256;

bool IsSameBank(const Supplier::Bank& one, const Supplier::Bank& other) {
  return one.kind == other.kind && Lower(one.name) == Lower(other.name);
}

}  // namespace

const Chain* BankTable::KnownChain(std::string_view text, int device) const {
  for (const Route& route : routes_) {
    if (route.device == device && route.text == text) return &route.chain;
  }
  return nullptr;
}

Chain BankTable::FetchChain(std::string_view text, int device, uint64_t epoch) {
  AbandonLost();
  ArenaLock lock(mutex_);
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
Pool& BankTable::PoolOf(const Supplier::Bank& bank) {
  const auto latest = std::find_if(pools_.rbegin(), pools_.rend(),
                                   [&](const Pool& known) { return IsSameBank(known.bank, bank); });
  if (latest == pools_.rend()) return pools_.emplace_back(bank, total_);
  if (!latest->abandoned) return *latest;
  const Account& earlier = latest->account;
  Pool& pool = pools_.emplace_back(bank, total_);
  pool.account.memory_limit = earlier.memory_limit;
  pool.account.cache_limit = earlier.cache_limit;
  pool.account.pinned.SetLimit(earlier.pinned.limit());
  return pool;
}

void BankTable::AbandonLost() {
  const ArenaLock lock(mutex_);
  for (Pool& pool : pools_) {
    if (pool.abandoned || !pool.HasLostSegment()) continue;
    pool.abandoned = true;
    routes_.clear();
  }
}

void BankTable::Renumber(const std::vector<Supplier::Bank>& banks, uint64_t epoch) {
  const ArenaLock lock(mutex_);
  renumbered_in_ = epoch;
  for (Pool& pool : pools_) {
    const auto now =
        std::ranges::find_if(banks, [&](auto& bank) { return IsSameBank(pool.bank, bank); });
    pool.unlisted = now == banks.end();
    if (pool.unlisted && !std::exchange(pool.abandoned, true)) routes_.clear();
    if (pool.unlisted || now->id == pool.bank.id) continue;
    const std::string number = std::to_string(std::exchange(pool.bank.id, now->id));
    std::erase_if(routes_, [&](const Route& route) { return route.text == number; });
  }
}

void BankTable::ForgetRoutes() {
  const ArenaLock lock(mutex_);
  routes_.clear();
}

std::map<uint32_t, mtier_holding> BankTable::TakeActivity() {
  const ArenaLock lock(mutex_);
  std::map<uint32_t, mtier_holding> banks;
  for (Pool& pool : pools_) {
    mtier_holding unreported{};
    mtier_holding& activity = pool.unlisted ? unreported : banks[pool.bank.id];
    activity.active_bytes += pool.account.active_bytes;
    activity.written_bytes += std::exchange(pool.written_bytes, 0);
    activity.read_bytes += std::exchange(pool.read_bytes, 0);
  }
  return banks;
}

std::pair<std::vector<uint32_t>, uint64_t> BankTable::NumbersAndActiveBytes(
    const std::set<std::string>& names) {
  const ArenaLock lock(mutex_);
  std::vector<uint32_t> numbers;
  uint64_t active = 0;
  for (const Pool& pool : pools_) {
    if (!names.contains(pool.bank.name)) continue;
    numbers.push_back(pool.bank.id);
    active += pool.account.active_bytes;
  }
  return {numbers, active};
}

}  // namespace mtier::client
