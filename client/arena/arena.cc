#include "client/arena/arena.h"

#include <algorithm>

#include "common/sizes.h"
#include "common/text.h"

namespace mtier::client {
namespace {

using namespace std::chrono_literals;

// A new segment is half of what is held already, so leases are few and at most a third is unused.
constexpr uint64_t kGrowthPart = 2;
constexpr uint64_t kLeastSegment = 16 * kMiB;
constexpr uint64_t kLargestSegment = kGiB;
// Each of a disk bank's takes a descriptor, so there they go on growing, by this part.
constexpr uint64_t kStagedGrowthPart = 16;
constexpr auto kRefusalHolds = 250ms;
// About what the smallest lease costs. Waiting that long for a retiring block keeps a program that
// runs ahead of its transfers from leasing room that it will never need again.
constexpr auto kWaitBeforeLeasing = 5ms;
constexpr auto kWaitWithoutDaemon = 1s;
constexpr auto kLookAgain = 10ms;

// The daemon's refusal, which waiting may cure, unlike that of a limit.
class Shortage : public Failure {
 public:
  explicit Shortage(const Failure& refusal) : Failure(refusal) {}
};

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
    return chain != nullptr ? CutCached(*chain, request) : kNoBlock;
  };
  if (const BlockId id = cut()) return id;
  Collect(lock);
  return cut();
}

BlockId Arena::Allocate(const Request& request) {
  const BlockId id = request.reserve ? kNoBlock : AllocateCached(request);
  return id != kNoBlock ? id : Afresh([&] { return Obtain(request); });
}

// Repeats an attempt that a restart or a reload has overtaken.
BlockId Arena::Afresh(const std::function<BlockId()>& attempt) {
  for (const Deadline deadline = Clock::now() + patience_;;) {
    try {
      return attempt();
    } catch (const Supplier::Stale&) {
      if (Clock::now() >= deadline) throw;
    }
  }
}

// While the daemon is away, any room that the client has is better than waiting for it.
BlockId Arena::MakeDo(const Request& request) {
  Lock lock(mutex_);
  const Chain* known = KnownChain(request.bank, request.device);
  if (known == nullptr) return kNoBlock;
  Chain chain = *known;
  if (request.addressable) CheckAddressable(chain.front()->bank);
  if (request.reserve) chain.resize(1);
  lock.unlock();
  AwaitRoom(chain, request, Clock::now() + kWaitWithoutDaemon);
  lock.lock();
  const auto found = std::ranges::find_if(chain, [&](Pool* pool) { return Fits(*pool, request); });
  return found == chain.end() ? kNoBlock : Cut(**found, request);
}

void Arena::CheckLimit(const Pool& pool, const Request& request) const {
  const auto check = [&](uint64_t limit, std::optional<Blocks::Pool> scope) {
    const uint64_t active = blocks_.usage(scope).active_bytes;
    if (request.reserve || active + request.size <= limit) return;
    Fail(Code::kOutOfMemory,
         "cannot allocate {}: this process has {} in {}, and its memory limit is {}. Free tensors, "
         "or raise the limit",
         FormatSize(request.size), FormatSize(active),
         scope ? "bank " + Quote(pool.bank.name) : "all banks", FormatSize(limit));
  };
  check(limits_.memory, std::nullopt);
  check(pool.limits.memory, pool.index);
}

void Arena::CheckCacheable(const Pool& pool, uint64_t size) const {
  const uint64_t limit = std::min(limits_.cache, pool.limits.cache);
  if (size <= limit) return;
  Fail(Code::kOutOfMemory,
       "cannot reserve {} in bank {}: this process's cache limit is {}. Reserve less, or raise the "
       "limit",
       FormatSize(size), Quote(pool.bank.name), FormatSize(limit));
}

bool Arena::Fits(const Pool& pool, const Request& request) const {
  return (pool.bank.addressable || !request.addressable) && blocks_.Fits(pool.index, request.size);
}

BlockId Arena::Cut(const Pool& pool, const Request& request) {
  CheckLimit(pool, request);
  if (request.stream) {
    if (const BlockId id = blocks_.Reuse(pool.index, request.size, *request.stream)) return id;
  }
  return blocks_.Cut(pool.index, request.reserve ? 0 : request.size, request.size);
}

BlockId Arena::CutCached(const Chain& chain, const Request& request) {
  if (request.addressable) CheckAddressable(chain.front()->bank);
  for (const Pool* pool : chain) {
    if (request.addressable && !pool->bank.addressable) break;
    if (const BlockId id = Cut(*pool, request)) return id;
    if (request.size < pool->refused_size || Clock::now() >= pool->refused_until) break;
  }
  return kNoBlock;
}

// The order is for the whole chain, and has no preferred size.
std::pair<Arena::Chain, Supplier::Order> Arena::PlanOrder(const Request& request) {
  CheckSize(request.size);
  const uint64_t epoch = supplier_.Epoch();
  const Chain chain = FetchChain(request.bank, request.device, epoch);
  const Lock lock(mutex_);
  const Pool& first = *chain.front();
  if (request.addressable) CheckAddressable(first.bank);
  return {chain,
          {.epoch = epoch,
           .bank_id = first.bank.id,
           .overflow_limit = static_cast<uint32_t>(chain.size() - 1),
           .least_bytes = blocks_.Footprint(first.index, request.size),
           .device = request.device,
           .addressable = request.addressable}};
}

BlockId Arena::Obtain(const Request& request) {
  if (const BlockId id = supplier_.Present() ? kNoBlock : MakeDo(request)) return id;
  auto [chain, order] = PlanOrder(request);
  if (request.reserve) chain.resize(1);
  const Deadline deadline = Clock::now() + patience_;
  AwaitRoom({chain.front()}, request, Clock::now() + kWaitBeforeLeasing);
  while (true) {
    {
      const Lock lock(mutex_);
      CheckLimit(*chain.front(), request);
    }
    try {
      const std::lock_guard turn(chain.front()->leasing);
      order.preferred_bytes =
          request.reserve ? 0 : std::max(PreferredSize(chain), order.least_bytes);
      if (const BlockId id = CutOrLease(chain, order, request)) return id;
    } catch (const Shortage&) {
      if (!AwaitRoom(chain, request, deadline)) throw;
    }
  }
}

uint64_t Arena::PreferredSize(const Chain& chain) {
  const Lock lock(mutex_);
  uint64_t held = 0;
  uint64_t staged = 0;
  for (const Pool* pool : chain) {
    held += blocks_.usage(pool->index).leased_bytes;
    if (!pool->bank.addressable) staged += blocks_.usage(pool->index).leased_bytes;
  }
  // A segment too large to be cached would be leased anew for each tensor.
  const uint64_t least = std::min({kLeastSegment, limits_.cache, chain.front()->limits.cache});
  return std::clamp(held / kGrowthPart, least,
                    std::max(kLargestSegment, staged / kStagedGrowthPart));
}

// Asks the daemon for the banks ahead of the first whose cache has room. kNoBlock if they are full
// and that room has gone meanwhile.
BlockId Arena::CutOrLease(const Chain& chain, Supplier::Order order, const Request& request) {
  Lock lock(mutex_);
  Collect(lock);
  const auto fits = [&](const Pool* pool) { return Fits(*pool, request); };
  const auto note_refusals = [&](Chain::const_iterator end) {
    for (auto pool = chain.begin(); pool != end; ++pool) {
      if (request.addressable && !(*pool)->bank.addressable) continue;
      (*pool)->refused_size = request.size;
      (*pool)->refused_until = Clock::now() + kRefusalHolds;
    }
  };
  const auto cached = std::find_if(chain.begin(), chain.end(), fits);
  if (cached == chain.begin()) return Cut(**cached, request);
  if (request.reserve) CheckCacheable(*chain.front(), order.least_bytes);
  order.overflow_limit = cached - chain.begin() - 1;
  lock.unlock();

  Supplier::Delivery delivery;
  try {
    delivery = supplier_.Deliver(order);
  } catch (const Supplier::Stale&) {
    throw;
  } catch (const Failure& failure) {
    const bool can_do_without = failure.code() == Code::kUnavailable && cached != chain.end();
    if (failure.code() != Code::kOutOfMemory && !can_do_without) throw;
    lock.lock();
    note_refusals(cached);
    const auto now_cached = std::find_if(chain.begin(), chain.end(), fits);
    if (now_cached != chain.end()) return Cut(**now_cached, request);
    if (cached == chain.end()) throw Shortage(failure);
    return kNoBlock;
  }
  const auto granted = Granted(chain.begin(), cached, order, delivery, lock);
  note_refusals(granted);
  // Kept for a block that is refused, the segment would be cached whatever the cache limit.
  try {
    CheckLimit(**granted, request);
  } catch (...) {
    lock.unlock();  // before the delivery is given back
    throw;
  }
  blocks_.AddSegment((*granted)->index, std::move(delivery.segment));
  return Cut(**granted, request);
}

// The pool that a delivery belongs to. Takes the lock, unless it throws.
Arena::Chain::const_iterator Arena::Granted(Chain::const_iterator begin, Chain::const_iterator end,
                                            const Supplier::Order& order,
                                            Supplier::Delivery& delivery, Lock& lock) const {
  lock.lock();
  const auto granted =
      std::find_if(begin, end, [&](const Pool* pool) { return pool->bank.id == delivery.bank_id; });
  // Another thread has met a new daemon since, and renumbered the pools.
  if (renumbered_in_ > order.epoch) {
    lock.unlock();
    throw Supplier::Stale({Code::kUnavailable, "mtierd keeps restarting. See its log"});
  }
  if (granted == end || delivery.segment->size() < order.least_bytes) {
    lock.unlock();
    Fail(Code::kInternal, "mtierd granted what was not asked for. Install matching versions");
  }
  delivery.segment->ChargeTo((*granted)->limits.wiring);
  return granted;
}

BlockId Arena::AllocateSolo(const Request& request) {
  return Afresh([&] { return ObtainSolo(request); });
}

BlockId Arena::ObtainSolo(const Request& request) {
  auto [chain, order] = PlanOrder(request);
  order.for_share = true;
  Supplier::Delivery delivery = supplier_.Deliver(order);
  Lock lock(mutex_, std::defer_lock);
  const Pool* pool = *Granted(chain.begin(), chain.end(), order, delivery, lock);
  return blocks_.AddSolo(pool->index, std::move(delivery.segment), request.size);
}

BlockId Arena::AdoptSolo(const Supplier::Bank& bank, std::unique_ptr<Segment> segment,
                         uint64_t size) {
  const Lock lock(mutex_);
  Pool& pool = PoolOf(bank);
  segment->ChargeTo(pool.limits.wiring);
  return blocks_.AddSolo(pool.index, std::move(segment), size);
}

// False if asking again can do no better.
bool Arena::AwaitRoom(const Chain& chain, const Request& request, Deadline deadline) {
  Lock lock(mutex_);
  const auto has_room = [&] {
    return std::any_of(chain.begin(), chain.end(),
                       [&](const Pool* pool) { return Fits(*pool, request); });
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
    if (oldest != waits.end())
      oldest->transfer->Await(std::min(deadline, Clock::now() + kLookAgain));
    lock.lock();
    Collect(lock);
  }
  return false;
}

void Arena::Collect(Lock& lock) {
  if (!blocks_.HasRetiring()) return;
  const std::vector<Blocks::Wait> waits = blocks_.Waits();
  lock.unlock();
  for (const Blocks::Wait& wait : waits) wait.transfer->Poll();
  lock.lock();
  blocks_.Sweep();
}

std::vector<TransferPtr> Arena::Unfinished() {
  const Lock lock(mutex_);
  return blocks_.Unfinished();
}

}  // namespace mtier::client
