#include "client/arena/arena.h"

#include <algorithm>

#include "common/protocol.h"
#include "common/sizes.h"

namespace mtier::client {
namespace {

using namespace std::chrono_literals;

// A new segment is half of what is held already, so leases are few and at most a third is unused.
constexpr uint64_t kGrowthPart = 2;
constexpr uint64_t kLeastSegment = 16 * kMiB;
constexpr uint64_t kLargestSegment = kGiB;
constexpr auto kRefusalHolds = 250ms;
// Well inside the daemon's patience with a client that owes it an answer.
constexpr auto kTrimWait = 500ms;
constexpr auto kLookAgain = 10ms;
constexpr size_t kMaxRoutes = 256;

void CheckSize(uint64_t size) {
  if (size <= kMaxBytes) return;
  Fail(Code::kInvalidArgument, "cannot allocate {} bytes: the limit for a block is {}", size,
       FormatSize(kMaxBytes));
}

}  // namespace

BlockId Arena::AllocateCached(const Request& request) {
  CheckSize(request.size);
  Lock lock(mutex_);
  const auto cut = [&] {
    const Chain* chain = KnownChain(request.bank, request.device);
    return chain != nullptr ? CutCached(*chain, request.size) : kNoBlock;
  };
  if (const BlockId id = cut()) return id;
  Collect(lock);
  return cut();
}

BlockId Arena::Allocate(const Request& request) {
  const BlockId id = AllocateCached(request);
  return id != kNoBlock ? id : Obtain(request, false);
}

BlockId Arena::AllocateExactly(const Request& request) { return Obtain(request, true); }

BlockId Arena::CutCached(const Chain& chain, uint64_t size) {
  for (const Pool* pool : chain) {
    if (const BlockId id = blocks_.Cut(pool->index, size)) return id;
    if (size < pool->refused_size || Clock::now() >= pool->refused_until) break;
  }
  return kNoBlock;
}

BlockId Arena::Obtain(const Request& request, bool exactly) {
  CheckSize(request.size);
  Supplier::Order order{.epoch = supplier_.Epoch(),
                        .least_bytes = Blocks::Footprint(request.size),
                        .device = request.device};
  Chain chain = FetchChain(request.bank, request.device, order.epoch);
  if (exactly) chain.resize(1);
  const Deadline deadline = Clock::now() + patience_;
  while (true) {
    try {
      const std::lock_guard turn(chain.front()->leasing);
      Lock lock(mutex_);
      Collect(lock);
      uint64_t held = 0;
      for (const Pool* pool : chain) held += blocks_.usage(pool->index).leased_bytes;
      lock.unlock();
      order.preferred_bytes =
          exactly ? 0 : std::clamp(held / kGrowthPart, kLeastSegment, kLargestSegment);
      if (const BlockId id = CutOrLease(chain, order, request.size)) return id;
    } catch (const Failure& failure) {
      if (failure.code() != Code::kOutOfMemory || !AwaitRoom(chain, request.size, deadline)) throw;
    }
  }
}

// Asks the daemon for the banks ahead of the first whose cache has room. kNoBlock if they are full
// and that room has gone meanwhile.
BlockId Arena::CutOrLease(const Chain& chain, Supplier::Order order, uint64_t size) {
  Lock lock(mutex_);
  const auto fits = [&](const Pool* pool) { return blocks_.Fits(pool->index, size); };
  const auto note_refusals = [&](Chain::const_iterator end) {
    for (auto pool = chain.begin(); pool != end; ++pool) {
      (*pool)->refused_size = size;
      (*pool)->refused_until = Clock::now() + kRefusalHolds;
    }
  };
  const auto cached = std::find_if(chain.begin(), chain.end(), fits);
  if (cached == chain.begin()) return blocks_.Cut((*cached)->index, size);
  order.bank_id = chain.front()->bank.id;
  order.overflow_limit = cached - chain.begin() - 1;
  order.preferred_bytes = std::max(order.preferred_bytes, order.least_bytes);
  lock.unlock();

  Supplier::Delivery delivery;
  try {
    delivery = supplier_.Deliver(order);
  } catch (const Failure& failure) {
    if (failure.code() != Code::kOutOfMemory) throw;
    lock.lock();
    note_refusals(cached);
    const auto now_cached = std::find_if(chain.begin(), chain.end(), fits);
    if (now_cached != chain.end()) return blocks_.Cut((*now_cached)->index, size);
    if (cached == chain.end()) throw;
    return kNoBlock;
  }
  lock.lock();
  const auto granted = std::find_if(
      chain.begin(), cached, [&](const Pool* pool) { return pool->bank.id == delivery.bank_id; });
  if (granted == cached || delivery.segment->size() < order.least_bytes) {
    lock.unlock();
    Fail(Code::kInternal, "mtierd granted what was not asked for. Install matching versions");
  }
  note_refusals(granted);
  blocks_.AddSegment((*granted)->index, std::move(delivery.segment));
  return blocks_.Cut((*granted)->index, size);
}

// False if asking again can do no better.
bool Arena::AwaitRoom(const Chain& chain, uint64_t size, Deadline deadline) {
  Lock lock(mutex_);
  const auto has_room = [&] {
    return std::any_of(chain.begin(), chain.end(),
                       [&](const Pool* pool) { return blocks_.Fits(pool->index, size); });
  };
  // Blocks retire in any order, so it never waits long for one without looking at the others.
  for (bool waited = false; Clock::now() < deadline; waited = true) {
    std::vector<Blocks::Wait> waits = blocks_.Waits();
    std::erase_if(waits, [&](const Blocks::Wait& wait) {
      return std::find(chain.begin(), chain.end(), &pools_[wait.pool]) == chain.end();
    });
    if (has_room()) return true;
    if (waits.empty()) return waited;
    lock.unlock();
    const auto oldest = std::find_if(waits.begin(), waits.end(),
                                     [](const auto& wait) { return !wait.transfer->ended(); });
    if (oldest != waits.end()) oldest->transfer->Await(Clock::now() + kLookAgain);
    lock.lock();
    Collect(lock);
  }
  return false;
}

void Arena::Collect(Lock& lock) {
  std::vector<Blocks::Wait> waits = blocks_.Waits();
  if (waits.empty()) return;
  lock.unlock();
  for (const Blocks::Wait& wait : waits) wait.transfer->Poll();
  lock.lock();
  blocks_.Sweep();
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
  for (const Supplier::Bank& bank : banks) chain.push_back(&PoolOf(bank));
  if (epoch == routes_epoch_) routes_.push_back({std::string(text), device, chain});
  return chain;
}

// Segments outlive a restart of the daemon, and go on serving the bank of the same name.
Arena::Pool& Arena::PoolOf(const Supplier::Bank& bank) {
  auto pool = std::find_if(pools_.begin(), pools_.end(), [&](const Pool& known) {
    return !known.abandoned && known.bank.name == bank.name && known.bank.kind == bank.kind;
  });
  if (pool == pools_.end()) {
    pools_.emplace_back().index = blocks_.AddPool();
    pool = pools_.end() - 1;
  }
  pool->bank = bank;
  return *pool;
}

void Arena::AbandonLost() {
  const Lock lock(mutex_);
  for (Pool& pool : pools_) {
    if (pool.abandoned || !blocks_.HasLost(pool.index)) continue;
    pool.abandoned = true;
    routes_.clear();
  }
}

uint32_t Arena::BankId(std::string_view text) {
  Lock lock(mutex_);
  if (const Chain* known = KnownChain(text, kHost)) return known->front()->bank.id;
  lock.unlock();
  const Chain chain = FetchChain(text, kHost, supplier_.Epoch());
  lock.lock();
  return chain.front()->bank.id;
}

std::map<uint32_t, Blocks::Usage> Arena::Usage() {
  const Lock lock(mutex_);
  std::map<uint32_t, Blocks::Usage> banks;
  for (const Pool& pool : pools_) banks[pool.bank.id] += blocks_.usage(pool.index);
  return banks;
}

void Arena::Trim(const std::vector<uint32_t>& bank_ids) {
  const Deadline deadline = Clock::now() + kTrimWait;
  const auto named = [&](Blocks::Pool pool) {
    return std::find(bank_ids.begin(), bank_ids.end(), pools_[pool].bank.id) != bank_ids.end();
  };
  const auto release = [&] {
    const std::lock_guard turn(trimming_);
    std::vector<std::vector<std::unique_ptr<Segment>>> empty;  // destroyed after the lock
    Lock lock(mutex_);
    Collect(lock);
    for (const Pool& pool : pools_) {
      if (named(pool.index)) empty.push_back(blocks_.TakeEmpty(pool.index));
    }
    std::vector<Blocks::Wait> waits = blocks_.Waits();
    std::erase_if(waits,
                  [&](const auto& wait) { return !wait.frees_segment || !named(wait.pool); });
    return waits;
  };
  const std::vector<Blocks::Wait> waits = release();
  for (const Blocks::Wait& wait : waits) wait.transfer->Await(deadline);
  if (!waits.empty()) release();
}

std::vector<TransferPtr> Arena::Unfinished() {
  const Lock lock(mutex_);
  return blocks_.Unfinished();
}

}  // namespace mtier::client
