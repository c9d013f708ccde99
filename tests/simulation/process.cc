#include "tests/simulation/process.h"

#include <algorithm>

#include "common/sizes.h"
#include "tests/simulation/world.h"

namespace mtier::simulation {
namespace {

using namespace std::chrono_literals;
using client::Arena;

constexpr Clock::duration kPatience = 2s;
constexpr size_t kMostBlocks = 24;

uint64_t AnySize() { return world.Below(uint64_t{1} << (9 + world.Below(17))); }
std::string AnyName() { return std::to_string(world.Below(3)); }

template <typename Item>
Item TakeAny(std::vector<Item>& items) {
  std::swap(items[world.Below(items.size())], items.back());
  Item taken = items.back();
  items.pop_back();
  return taken;
}

}  // namespace

class Process::Memory final : public client::Segment {
 public:
  Memory(Process& owner, LeaseId id, const Holding& holding)
      : Segment(nullptr, holding.size), lease_id(id), boot(owner.boot_), owner_(owner) {
    owner.held_[id] = holding;
  }
  ~Memory() override { owner_.Release(lease_id, *this); }

  const LeaseId lease_id;
  const uint64_t boot;

 private:
  Process& owner_;
};

// A transfer or a kernel, which ends at its own time.
class Process::Work final : public client::Transfer {
 public:
  bool over() const { return world.now >= end_; }
  bool Await(Deadline deadline) override {
    Require(deadline < Deadline::max(), "every wait has a bound");
    if (!over() && deadline > world.now) ++world.events["waits"];
    world.SleepUntil(std::min(deadline, end_));
    if (over()) MarkEnded();
    return over();
  }
  void Precede(const client::Stream&) override {}

 private:
  const Deadline end_ = world.now + std::chrono::microseconds(1 << world.Below(24));
};

Process::Process(Node& node, UserId user) : node_(node), user_(user) {
  arena_.emplace(static_cast<Supplier&>(*this), user, kPatience);
}

Process::~Process() {
  dying_ = true;
  arena_.reset();
  if (connected()) node_.Disconnect(client_);
}

void Process::Step() {
  if (stopped) return;
  const Deadline began = world.now;
  const uint64_t dice = world.Below(100);
  if (dice < 40 && live_.size() < kMostBlocks) {
    Allocate(dice < 6);
  } else if (dice < 76) {
    Free();
  } else if (dice < 83) {
    Publish();
  } else if (dice < 87) {
    Attach();
  } else if (dice < 92) {
    arena_->cache().ReleaseSurplus();
  } else if (dice < 93) {
    arena_->cache().SetLimit(std::nullopt, MTIER_CACHE_LIMIT, world.Below(4) * 32 * kMiB);
  } else if (dice < 95) {
    arena_->cache().Clear(std::nullopt);
    Require(arena_->cache().Usage(std::nullopt).cached_bytes == 0, "a trim leaves no cache");
  } else if (node_.running()) {
    Epoch();  // as its thread does, unasked
    RetryReleases();
  }
  // The waits of one call, and those of all the clients that it has trimmed.
  Require(world.now - began < 30s, "every waiter finishes");
}

void Process::Check() {
  std::erase_if(retiring_, [](const Block& block) { return block.work->over(); });
  uint64_t active = 0;
  for (const Block& block : live_) {
    const Arena::Location place = arena_->Locate(block.id);
    Require(place.segment == block.place.segment && place.offset == block.place.offset,
            "a block stays where it is");
    const Holding& holding = held_.at(static_cast<const Memory*>(place.segment)->lease_id);
    Require(!connected() || place.bank_id == node_.NumberOf(holding.bank),
            "a block knows its bank");
    if (!place.dedicated) active += place.size;
  }
  Require(arena_->cache().Usage(std::nullopt).active_bytes == active, "bytes add up");
  if (!connected()) return;
  std::map<LeaseId, Holding> counted = node_.HoldingsOf(client_);
  for (const LeaseId lease : unreleased_) counted.erase(lease);
  Require(counted == held_, "the daemon counts what a client holds");
}

// Waits for a daemon, and declares to it if it is a new one.
uint64_t Process::Epoch() {
  if (!node_.running()) {
    world.SleepUntil(world.now + 250ms);
    node_.Start();
  }
  if (connected()) return boot_;
  boot_ = node_.boot();
  client_ = node_.Connect(user_, [this](const auto& banks) { return Answer(banks); });
  unreleased_.clear();
  for (const auto& [lease, holding] : held_) node_.Declare(client_, lease, holding);
  for (const uint64_t version : published_) node_.Readopt(client_, version);
  arena_->banks().Renumber({Describe(0), Describe(1), Describe(2)}, boot_);
  return boot_;
}

Process::Bank Process::Describe(Place bank) const {
  return {node_.NumberOf(bank), 0, kBanks.at(bank), bank < 2};
}

std::vector<Process::Bank> Process::FindBank(std::string_view text, int) {
  Epoch();
  std::vector<Bank> chain;
  for (Place bank = 0; bank < kBanks.size(); ++bank) {
    if (text == kBanks.at(bank) || !chain.empty()) chain.push_back(Describe(bank));
  }
  return chain;
}

Process::Delivery Process::Deliver(const Order& order) {
  const Failure gone(Code::kUnavailable, "the daemon has gone");
  if (Epoch() != order.epoch) throw Stale(gone);
  const LeaseId lease = ++last_lease_;
  const Place first = node_.PlaceOf(order.bank_id);
  const auto ask = [&] {
    return node_.Lease(client_, lease, first, first + order.overflow_limit, order.least_bytes,
                       order.preferred_bytes);
  };
  const Holding granted = ask();
  if (!world.OneIn(10)) {
    return {node_.NumberOf(granted.bank), std::make_unique<Memory>(*this, lease, granted)};
  }
  ++world.events["lost replies"];
  if (world.OneIn(10)) {
    node_.Kill();
    throw Stale(gone);
  }
  Require(ask() == granted, "a repeated lease is the same lease");
  unreleased_.insert(lease);
  Fail(Code::kTimeout, "both replies were lost");
}

bool Process::Answer(const std::vector<BankId>& banks) {
  if (stopped) return false;
  arena_->cache().Trim(banks);
  for (const BankId bank : banks) {
    const uint64_t cached = arena_->cache().Usage(kBanks.at(node_.PlaceOf(bank))).cached_bytes;
    Require(cached == 0 || !retiring_.empty(), "a trim leaves no cache");
  }
  return true;
}

void Process::Release(LeaseId lease, const client::Segment& segment) {
  if (dying_) return;
  const auto inside = [&](const Block& block) {
    return block.place.segment == &segment && !(block.work && block.work->over());
  };
  Require(std::ranges::none_of(live_, inside) && std::ranges::none_of(retiring_, inside),
          "no segment goes while a block or a transfer needs it");
  held_.erase(lease);
  if (!connected()) return;
  if (world.OneIn(10)) {
    unreleased_.insert(lease);
  } else {
    node_.Release(client_, lease);
  }
}

void Process::RetryReleases() {
  for (const LeaseId lease : std::exchange(unreleased_, {})) node_.Release(client_, lease);
}

void Process::Allocate(bool dedicated) {
  const client::BlockRequest request = {
      .bank = kBanks.at(world.Below(kBanks.size())), .size = AnySize(), .dedicated = dedicated};
  try {
    Keep(arena_->chooser().Allocate(request), request.size);
  } catch (const Failure& failure) {
    Require(failure.code() != Code::kInternal && failure.code() != Code::kInvalidArgument,
            failure.what());
    ++world.events["refusals"];
  }
}

void Process::Keep(client::BlockId id, uint64_t size) {
  const Arena::Location place = arena_->Locate(id);
  Require(place.size == size && place.offset + size <= place.segment->size() &&
              place.offset % client::Heap::kAlignment == 0,
          "a block lies in its segment, aligned");
  const auto overlaps = [&](const Block& other) {
    return other.place.segment == place.segment && !(other.work && other.work->over()) &&
           other.place.offset < place.offset + size &&
           place.offset < other.place.offset + other.place.size;
  };
  Require(std::ranges::none_of(live_, overlaps) && std::ranges::none_of(retiring_, overlaps),
          "no two blocks overlap");
  live_.push_back({id, place});
  ++world.events["blocks"];
}

void Process::Free() {
  if (live_.empty()) return;
  Block block = TakeAny(live_);
  std::vector<client::TransferPtr> fences;
  if (world.OneIn(3)) {
    fences.push_back(block.work = std::make_shared<Work>());
    retiring_.push_back(block);
  }
  arena_->Free(block.id, fences);
}

void Process::Publish() {
  const auto block = std::ranges::find_if(live_, [&](const Block& one) {
    const auto& memory = *static_cast<const Memory*>(one.place.segment);
    return one.place.dedicated && memory.boot == boot_ && held_.at(memory.lease_id).version == 0;
  });
  if (block == live_.end() || !connected()) return;
  const std::unique_ptr<client::Segment> segment = arena_->Surrender(block->id);
  live_.erase(block);
  const bool transient = world.OneIn(2);
  const uint64_t version =
      node_.Publish(client_, static_cast<const Memory&>(*segment).lease_id, AnyName(), transient);
  if (transient) published_.insert(version);
}

void Process::Attach() {
  Epoch();
  const LeaseId lease = ++last_lease_;
  if (const std::optional<Holding> hold = node_.Attach(client_, lease, AnyName())) {
    Keep(arena_->Adopt(Describe(hold->bank), std::make_unique<Memory>(*this, lease, *hold),
                       hold->size),
         hold->size);
  }
}

}  // namespace mtier::simulation
