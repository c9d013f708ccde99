#include "client/arena/segment_cache.h"

#include <algorithm>
#include <span>

namespace mtier::client {
namespace {

// How long a trim waits for transfers: well inside the time that the daemon waits for an answer.
constexpr std::chrono::milliseconds kTrimWait{500};

// Moves empty segments of `pools` to `taken`, the largest first, until `account` caches at most
// `keep` bytes.
void TakeEmpty(std::ranges::range auto&& pools, const Account& account, uint64_t keep,
               Pool::Segments& taken) {
  if (account.cached_bytes <= keep) return;
  std::vector<HeldSegment*> empty;
  for (Pool& pool : pools) pool.ListEmpty(empty);
  std::ranges::stable_sort(empty, {},
                           [](const HeldSegment* held) { return held->segment->size(); });
  for (; account.cached_bytes > keep; empty.pop_back()) {
    taken.push_back(empty.back()->pool->RemoveEmpty(*empty.back()));
  }
}

}  // namespace

// Null for all banks. May let go of the lock for a while.
Pool* SegmentCache::PoolFor(ArenaLock& lock, Scope scope) {
  if (!scope) return nullptr;
  if (const Chain* known = banks_.KnownChain(*scope, kHost)) return known->front();
  lock.unlock();
  const Chain chain = banks_.FetchChain(*scope, kHost, supplier_.Epoch());
  lock.lock();
  return chain.front();
}

mtier_usage SegmentCache::Usage(Scope scope) {
  ArenaLock lock(mutex_);
  const Pool* pool = PoolFor(lock, scope);
  blocks_.Collect(lock);
  const Account& account = pool != nullptr ? pool->account : banks_.total();
  return {.active_bytes = account.active_bytes,
          .leased_bytes = account.leased_bytes,
          .leases_taken = account.leases_taken,
          .peak_bytes = account.peak_bytes,
          .cached_bytes = account.cached_bytes,
          .wired_bytes = account.pinned.used(),
          .memory_limit = account.memory_limit,
          .cache_limit = account.cache_limit,
          .wired_limit = account.pinned.limit()};
}

void SegmentCache::ResetPeak(Scope scope) {
  ArenaLock lock(mutex_);
  const Pool* one = PoolFor(lock, scope);
  for (Pool& pool : banks_.pools()) {
    if (one == nullptr || one == &pool) pool.account.peak_bytes = pool.account.active_bytes;
  }
  if (one == nullptr) banks_.total().peak_bytes = banks_.total().active_bytes;
}

uint64_t SegmentCache::SetLimit(Scope scope, mtier_limit limit, uint64_t bytes) {
  ArenaLock lock(mutex_);
  Pool* pool = PoolFor(lock, scope);
  Account& account = pool != nullptr ? pool->account : banks_.total();
  if (limit == MTIER_WIRED_LIMIT) return account.pinned.SetLimit(bytes);
  const uint64_t before =
      std::exchange(limit == MTIER_MEMORY_LIMIT ? account.memory_limit : account.cache_limit,
                    std::min(bytes, kMaxBytes));
  lock.unlock();
  if (limit == MTIER_CACHE_LIMIT) ReleaseSurplus();
  return before;
}

// Also gives up what need not be kept in any bank. Returns the transfers after which there will be
// more to give up.
std::vector<TransferPtr> SegmentCache::TrimNow(const std::vector<uint32_t>& bank_ids) {
  const auto trims = [&](const Pool& pool) {
    return std::ranges::count(bank_ids, pool.bank.id) > 0;
  };
  const std::lock_guard turn(releasing_);
  Pool::Segments surplus;  // destroyed after the lock
  ArenaLock lock(mutex_);
  blocks_.Collect(lock);
  for (Pool& pool : banks_.pools()) {
    std::ranges::move(pool.spent, std::back_inserter(surplus));
    pool.spent.clear();
    TakeEmpty(std::span(&pool, 1), pool.account, trims(pool) ? 0 : pool.CacheLimit(), surplus);
  }
  TakeEmpty(banks_.pools(), banks_.total(), banks_.total().cache_limit, surplus);
  return blocks_.Waits([&](const Place& place) {
    return place.held->active_places == 0 &&
           (place.held->dedicated || trims(place.pool()) || place.pool().PassesCacheLimit());
  });
}

void SegmentCache::ReleaseSurplus() {
  if (!TrimNow({}).empty()) ReleaseLater();
}

void SegmentCache::Trim(const std::vector<uint32_t>& bank_ids) {
  const Deadline deadline = Clock::now() + kTrimWait;
  const std::vector<TransferPtr> waits = TrimNow(bank_ids);
  for (const TransferPtr& wait : waits) wait->Await(deadline);
  if (!waits.empty()) TrimNow(bank_ids);
}

std::function<bool()> SegmentCache::BeginTrim(const std::vector<uint32_t>& bank_ids) {
  if (bank_ids.empty()) return [] { return true; };
  return [this, bank_ids, deadline = Clock::now() + kTrimWait, waits = TrimNow(bank_ids)] {
    if (Clock::now() < deadline && !std::ranges::all_of(waits, &Transfer::Poll)) return false;
    if (!waits.empty()) TrimNow(bank_ids);
    return true;
  };
}

void SegmentCache::Clear(Scope scope) {
  std::vector<uint32_t> bank_ids;
  ArenaLock lock(mutex_);
  const Pool* one = PoolFor(lock, scope);
  for (const Pool& pool : banks_.pools()) {
    if (one == nullptr || one == &pool) bank_ids.push_back(pool.bank.id);
  }
  lock.unlock();
  Trim(bank_ids);
}

}  // namespace mtier::client
