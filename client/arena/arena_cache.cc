// The arena's figures and limits, and its part in giving segments back.
#include <algorithm>

#include "client/arena/arena.h"

namespace mtier::client {
namespace {

// Well inside the daemon's patience with a client that owes it an answer.
constexpr auto kTrimWait = std::chrono::milliseconds(500);

}  // namespace

// Null for all banks. May release the lock for a while.
Arena::Pool* Arena::PoolFor(Lock& lock, Scope scope) {
  if (!scope) return nullptr;
  if (const Chain* known = KnownChain(*scope, kHost)) return known->front();
  lock.unlock();
  const Chain chain = FetchChain(*scope, kHost, supplier_.Epoch());
  lock.lock();
  return chain.front();
}

Arena::Figures Arena::Usage(Scope scope) {
  Lock lock(mutex_);
  const Pool* pool = PoolFor(lock, scope);
  Collect(lock);
  const Limits& limits = pool != nullptr ? pool->limits : limits_;
  return {blocks_.usage(pool != nullptr ? std::optional(pool->index) : std::nullopt),
          limits.wiring.used(), limits.memory, limits.cache, limits.wiring.limit()};
}

void Arena::ResetPeak(Scope scope) {
  Lock lock(mutex_);
  if (const Pool* pool = PoolFor(lock, scope)) return blocks_.ResetPeak(pool->index);
  for (const Pool& pool : pools_) blocks_.ResetPeak(pool.index);
  blocks_.ResetPeak(std::nullopt);
}

uint64_t Arena::SetLimit(Scope scope, Limit limit, uint64_t bytes) {
  Lock lock(mutex_);
  Pool* pool = PoolFor(lock, scope);
  Limits& limits = pool != nullptr ? pool->limits : limits_;
  if (limit == Limit::kWired) return limits.wiring.SetLimit(bytes);
  return std::exchange(limit == Limit::kMemory ? limits.memory : limits.cache,
                       std::min(bytes, kMaxBytes));
}

std::map<uint32_t, Arena::Activity> Arena::TakeActivity() {
  const Lock lock(mutex_);
  std::map<uint32_t, Activity> banks;
  for (Pool& pool : pools_) {
    Activity unheard;
    Activity& activity = pool.unlisted ? unheard : banks[pool.bank.id];
    activity.active_bytes += blocks_.usage(pool.index).active_bytes;
    activity.written_bytes += std::exchange(pool.written_bytes, 0);
    activity.read_bytes += std::exchange(pool.read_bytes, 0);
  }
  return banks;
}

bool Arena::HasMoved() {
  const Lock lock(mutex_);
  return std::ranges::any_of(
      pools_, [](const Pool& pool) { return pool.written_bytes + pool.read_bytes > 0; });
}

std::pair<std::vector<uint32_t>, uint64_t> Arena::Survey(const std::set<std::string>& names) {
  const Lock lock(mutex_);
  std::vector<uint32_t> numbers;
  uint64_t active = 0;
  for (const Pool& pool : pools_) {
    if (!names.contains(pool.bank.name)) continue;
    numbers.push_back(pool.bank.id);
    active += blocks_.usage(pool.index).active_bytes;
  }
  return {numbers, active};
}

// Gives up what need not be kept, and all that the pools to `trim` cache. Returns the waits after
// which there will be more.
std::vector<Blocks::Wait> Arena::Release(const std::function<bool(const Pool&)>& trim) {
  const std::lock_guard turn(trimming_);
  Blocks::Segments surplus;  // destroyed after the lock
  Lock lock(mutex_);
  Collect(lock);
  surplus = blocks_.TakeSpent();
  for (const Pool& pool : pools_) {
    blocks_.TakeEmpty(pool.index, trim(pool) ? 0 : pool.CacheLimit(), surplus);
  }
  blocks_.TakeEmpty(std::nullopt, limits_.cache, surplus);
  std::vector<Blocks::Wait> waits = blocks_.Waits();
  std::erase_if(waits, [&](const Blocks::Wait& wait) {
    const Pool& pool = pools_[wait.pool];
    return !wait.frees_segment || !(wait.solo || trim(pool) || PassesCacheLimit(pool));
  });
  return waits;
}

bool Arena::Tidy() {
  return !Release([](const Pool&) { return false; }).empty();
}

void Arena::Trim(const std::vector<uint32_t>& bank_ids) {
  const Deadline deadline = Clock::now() + kTrimWait;
  const auto named = [&](const Pool& pool) {
    return std::find(bank_ids.begin(), bank_ids.end(), pool.bank.id) != bank_ids.end();
  };
  const std::vector<Blocks::Wait> waits = Release(named);
  for (const Blocks::Wait& wait : waits) wait.transfer->Await(deadline);
  if (!waits.empty()) Release(named);
}

void Arena::ClearCache(Scope scope) {
  std::vector<uint32_t> bank_ids;
  Lock lock(mutex_);
  const Pool* one = PoolFor(lock, scope);
  for (const Pool& pool : pools_) {
    if (one == nullptr || one == &pool) bank_ids.push_back(pool.bank.id);
  }
  lock.unlock();
  Trim(bank_ids);
}

}  // namespace mtier::client
