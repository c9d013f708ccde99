#include "client/arena/bank_chooser.h"

#include <algorithm>
#include <span>

#include "common/sizes.h"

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
class BanksFull : public Failure {
 public:
  explicit BanksFull(const Failure& refusal) : Failure(refusal) {}
};

bool Suits(const Pool& pool, const BlockRequest& request) {
  return pool.bank.addressable || !request.addressable;
}

Chain::const_iterator FirstWithRoom(const Chain& chain, const BlockRequest& request) {
  return std::ranges::find_if(
      chain, [&](const Pool* pool) { return Suits(*pool, request) && pool->Fits(request.size); });
}

void NoteRefusals(const Chain& chain, Chain::const_iterator end, const BlockRequest& request) {
  for (Pool* pool : std::span(chain.begin(), end)) {
    if (!Suits(*pool, request)) continue;
    pool->refused_size = request.size;
    pool->refused_until = Clock::now() + kRefusalHolds;
  }
}

}  // namespace

BlockId BankChooser::AllocateCached(const BlockRequest& request) {
  if (request.size > kMaxBytes) {
    Fail(Code::kInvalidArgument, "cannot allocate {} bytes: the limit for a block is {}",
         request.size, FormatSize(kMaxBytes));
  }
  if (request.reserve || request.dedicated) return kNoBlock;
  ArenaLock lock(mutex_);
  if (const BlockId id = CutCached(request)) return id;
  blocks_.Collect(lock);
  return CutCached(request);
}

BlockId BankChooser::Allocate(const BlockRequest& request) {
  if (const BlockId id = AllocateCached(request)) return id;
  for (const Deadline deadline = Clock::now() + timeout_;;) {
    try {
      const bool alone = !request.dedicated && !supplier_.Present();
      const BlockId id = alone ? AllocateWithoutDaemon(request) : kNoBlock;
      return id != kNoBlock ? id : AllocateWithDaemon(request);
    } catch (const Supplier::Stale&) {  // a restart or a reload has overtaken the attempt
      if (Clock::now() >= deadline) throw;
    }
  }
}

BlockId BankChooser::CutCached(const BlockRequest& request) {
  const Chain* chain = banks_.KnownChain(request.bank, request.device);
  if (chain == nullptr) return kNoBlock;
  if (request.addressable) CheckAddressable(chain->front()->bank);
  for (Pool* pool : *chain) {
    if (!Suits(*pool, request)) break;
    if (const BlockId id = Cut(*pool, request)) return id;
    if (request.size < pool->refused_size || Clock::now() >= pool->refused_until) break;
  }
  return kNoBlock;
}

BlockId BankChooser::Cut(Pool& pool, const BlockRequest& request) {
  CheckLimits(pool, request);
  if (request.stream) {
    if (const BlockId id = blocks_.Reuse(pool, request.size, *request.stream)) return id;
  }
  const std::optional<Place> place = pool.Cut(request.reserve ? 0 : request.size, request.size);
  return place ? blocks_.Add(*place) : kNoBlock;
}

void BankChooser::CheckLimits(const Pool& pool, const BlockRequest& request) const {
  for (const Account* account : {&std::as_const(banks_.total()), &pool.account}) {
    if (request.reserve || account->active_bytes + request.size <= account->memory_limit) continue;
    Fail(Code::kOutOfMemory,
         "cannot allocate {}: this process has {} in {}, and its memory limit is {}. Free tensors, "
         "or raise the limit",
         FormatSize(request.size), FormatSize(account->active_bytes),
         account == &pool.account ? "bank " + Quote(pool.bank.name) : "all banks",
         FormatSize(account->memory_limit));
  }
}

// While the daemon is away, any room that the client has is better than waiting for it.
BlockId BankChooser::AllocateWithoutDaemon(const BlockRequest& request) {
  ArenaLock lock(mutex_);
  const Chain* known = banks_.KnownChain(request.bank, request.device);
  if (known == nullptr) return kNoBlock;
  Chain chain = *known;
  if (request.addressable) CheckAddressable(chain.front()->bank);
  if (request.reserve) chain.resize(1);
  lock.unlock();
  AwaitRoom(chain, request, Clock::now() + kWaitWithoutDaemon);
  lock.lock();
  const auto found = FirstWithRoom(chain, request);
  return found == chain.end() ? kNoBlock : Cut(**found, request);
}

BlockId BankChooser::AllocateWithDaemon(const BlockRequest& request) {
  const uint64_t epoch = supplier_.Epoch();
  Chain chain = banks_.FetchChain(request.bank, request.device, epoch);
  if (request.reserve) chain.resize(1);
  Pool& first = *chain.front();
  Supplier::Delivery delivery;  // if it is not kept, it is unmapped after the lock has gone
  ArenaLock lock(mutex_);
  if (request.addressable) CheckAddressable(first.bank);
  const Supplier::Order order = {.epoch = epoch,
                                 .bank_id = first.bank.id,
                                 .overflow_limit = static_cast<uint32_t>(chain.size() - 1),
                                 .least_bytes = first.Footprint(request.size),
                                 .device = request.device,
                                 .addressable = request.addressable,
                                 .for_share = request.dedicated};
  lock.unlock();
  if (request.dedicated) {
    delivery = supplier_.Deliver(order);
    lock.lock();
    Pool& pool = **PoolGranted(chain, order, delivery);
    const BlockId id = blocks_.Add(pool.AddDedicated(std::move(delivery.segment), request.size));
    blocks_.Find(id).movable = request.bank.empty();
    return id;
  }
  const Deadline deadline = Clock::now() + timeout_;
  AwaitRoom({&first}, request, Clock::now() + kWaitBeforeLeasing);
  while (true) {
    lock.lock();
    CheckLimits(first, request);
    lock.unlock();
    try {
      const std::lock_guard turn(first.leasing);
      if (const BlockId id = CutOrLease(chain, order, request)) return id;
    } catch (const BanksFull&) {
      if (!AwaitRoom(chain, request, deadline)) throw;
    }
  }
}

uint64_t BankChooser::PreferredSize(const Chain& chain) const {
  uint64_t held = 0;
  uint64_t staged = 0;
  for (const Pool* pool : chain) {
    held += pool->account.leased_bytes;
    if (!pool->bank.addressable) staged += pool->account.leased_bytes;
  }
  // A segment too large to be cached would be leased anew for each tensor.
  const uint64_t least =
      std::min({kLeastSegment, banks_.total().cache_limit, chain.front()->account.cache_limit});
  return std::clamp(held / kGrowthPart, least,
                    std::max(kLargestSegment, staged / kStagedGrowthPart));
}

// Asks the daemon for the banks ahead of the first whose cache has room. kNoBlock if they are full
// and that room has gone meanwhile.
BlockId BankChooser::CutOrLease(const Chain& chain, Supplier::Order order,
                                const BlockRequest& request) {
  Supplier::Delivery delivery;  // if it is not kept, it is unmapped after the lock has gone
  ArenaLock lock(mutex_);
  blocks_.Collect(lock);
  const auto cached = FirstWithRoom(chain, request);
  if (cached == chain.begin()) return Cut(**cached, request);
  const uint64_t limit = std::min(banks_.total().cache_limit, chain.front()->account.cache_limit);
  if (request.reserve && order.least_bytes > limit) {
    Fail(Code::kOutOfMemory,
         "cannot reserve {} in bank {}: this process's cache limit is {}. Reserve less, or raise "
         "the limit",
         FormatSize(order.least_bytes), Quote(chain.front()->bank.name), FormatSize(limit));
  }
  order.overflow_limit = cached - chain.begin() - 1;
  order.preferred_bytes = request.reserve ? 0 : std::max(PreferredSize(chain), order.least_bytes);
  lock.unlock();
  try {
    delivery = supplier_.Deliver(order);
  } catch (const Supplier::Stale&) {
    throw;
  } catch (const Failure& failure) {
    const bool can_do_without = failure.code() == Code::kUnavailable && cached != chain.end();
    if (failure.code() != Code::kOutOfMemory && !can_do_without) throw;
    lock.lock();
    NoteRefusals(chain, cached, request);
    const auto now_cached = FirstWithRoom(chain, request);
    if (now_cached != chain.end()) return Cut(**now_cached, request);
    if (cached == chain.end()) throw BanksFull(failure);
    return kNoBlock;
  }
  lock.lock();
  const auto granted = PoolGranted(chain, order, delivery);
  NoteRefusals(chain, granted, request);
  // Kept for a block that is refused, the segment would be cached whatever the cache limit.
  CheckLimits(**granted, request);
  (*granted)->Add(std::move(delivery.segment));
  return Cut(**granted, request);
}

Chain::const_iterator BankChooser::PoolGranted(const Chain& chain, const Supplier::Order& order,
                                               const Supplier::Delivery& delivery) const {
  // Another thread has met a new daemon since, and renumbered the pools.
  if (banks_.renumbered_in() > order.epoch) {
    throw Supplier::Stale({Code::kUnavailable, "mtierd keeps restarting. See its log"});
  }
  const auto granted =
      std::ranges::find(chain, delivery.bank_id, [](const Pool* pool) { return pool->bank.id; });
  if (granted > chain.begin() + order.overflow_limit ||
      delivery.segment->size() < order.least_bytes) {
    Fail(Code::kInternal, "mtierd granted what was not asked for. Install matching versions");
  }
  return granted;
}

// False if asking again can do no better.
bool BankChooser::AwaitRoom(const Chain& chain, const BlockRequest& request, Deadline deadline) {
  ArenaLock lock(mutex_);
  // Blocks retire in any order, so it never waits long for one without looking at the others.
  for (bool waited = false; Clock::now() < deadline; waited = true) {
    if (FirstWithRoom(chain, request) != chain.end()) return true;
    const std::vector<TransferPtr> waits = blocks_.Waits(
        [&](const Place& place) { return std::ranges::count(chain, &place.pool()) > 0; });
    if (waits.empty()) return waited;
    lock.unlock();
    const auto oldest = std::ranges::find_if_not(waits, &Transfer::ended);
    if (oldest != waits.end()) (*oldest)->Await(std::min(deadline, Clock::now() + kLookAgain));
    lock.lock();
    blocks_.Collect(lock);
  }
  return false;
}

std::optional<std::pair<std::string, std::string>> BankChooser::Overflow(
    const BlockRequest& request, uint32_t bank_id) {
  const ArenaLock lock(mutex_);
  const Chain* chain = banks_.KnownChain(request.bank, request.device);
  for (size_t index = 1; chain != nullptr && index < chain->size(); ++index) {
    const Supplier::Bank& bank = (*chain)[index]->bank;
    if (bank.id == bank_id) return std::pair(chain->front()->bank.name, bank.name);
  }
  return std::nullopt;
}

}  // namespace mtier::client
