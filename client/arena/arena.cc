#include "client/arena/arena.h"

#include <algorithm>

#include "common/checksums.h"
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
constexpr auto kLookAgain = 10ms;
constexpr size_t kMaxRoutes = 256;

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

void CheckAddressable(const Supplier::Bank& bank, const Arena::Request& request) {
  if (bank.addressable || !request.addressable) return;
  Fail(Code::kUnsupported,
       "bank {} is a disk or dpu bank, so its memory has no addresses. Choose a host or gpu bank",
       Quote(bank.name));
}

// For a drive's sake, and so that damage to a page is damage to one block.
uint64_t AlignmentIn(const Supplier::Bank& bank) {
  return bank.addressable ? Heap::kAlignment : kPageBytes;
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
  return id != kNoBlock ? id : Obtain(request);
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
  return blocks_.Cut(pool.index, request.reserve ? 0 : request.size, request.size);
}

BlockId Arena::CutCached(const Chain& chain, const Request& request) {
  CheckAddressable(chain.front()->bank, request);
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
  CheckAddressable(first.bank, request);
  return {chain,
          {.epoch = epoch,
           .bank_id = first.bank.id,
           .overflow_limit = static_cast<uint32_t>(chain.size() - 1),
           .least_bytes = blocks_.Footprint(first.index, request.size),
           .device = request.device,
           .addressable = request.addressable}};
}

BlockId Arena::Obtain(const Request& request) {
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
                                            Supplier::Delivery& delivery, Lock& lock) {
  lock.lock();
  const auto granted =
      std::find_if(begin, end, [&](const Pool* pool) { return pool->bank.id == delivery.bank_id; });
  if (granted == end || delivery.segment->size() < order.least_bytes) {
    lock.unlock();
    Fail(Code::kInternal, "mtierd granted what was not asked for. Install matching versions");
  }
  delivery.segment->ChargeTo((*granted)->limits.wiring);
  return granted;
}

BlockId Arena::AllocateSolo(const Request& request) {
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
  const auto latest = std::find_if(pools_.rbegin(), pools_.rend(), [&](const Pool& known) {
    return known.bank.name == bank.name && known.bank.kind == bank.kind;
  });
  Pool* const earlier = latest == pools_.rend() ? nullptr : &*latest;
  Pool* pool = earlier;
  if (earlier == nullptr || earlier->abandoned) {
    pool = &pools_.emplace_back(blocks_.AddPool(AlignmentIn(bank)), limits_.wiring);
    if (earlier != nullptr) pool->limits.CopyFrom(earlier->limits);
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

std::vector<TransferPtr> Arena::Unfinished() {
  const Lock lock(mutex_);
  return blocks_.Unfinished();
}

}  // namespace mtier::client
