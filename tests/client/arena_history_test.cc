// Random histories of an arena, checked at every step against a list of its blocks. A seed replays.
#include <random>
#include <set>

#include "client/arena/arena.h"
#include "tests/client/model_supplier.h"
#include "tests/common/support.h"

namespace mtier::client {
namespace {

constexpr int kSteps = 1000;
// Scopes are numbered as the banks are, and then comes all of them.
constexpr uint32_t kAll = 2;
constexpr std::array<SegmentCache::Scope, 3> kScopes = {"fast", "slow", std::nullopt};

// Only the test ends it, and on the same thread, so waiting would be in vain.
class Fence final : public Transfer {
 public:
  bool Await(Deadline) override { return ended(); }
};

class ArenaHistory : public testing::TestWithParam<int> {
 protected:
  struct Known {
    BlockId id;
    Arena::Location place;
    std::shared_ptr<Fence> fence;  // set once it is retiring
  };

  struct Account {
    uint64_t peak = 0;
    uint64_t memory_limit = kMaxBytes;
    uint64_t cache_limit = kMaxBytes;
  };

  ArenaHistory() { model_.capacity = {64 * kMiB, 96 * kMiB}; }

  void Step() {
    const uint64_t dice = Below(100);
    if (dice < 35) return Allocate(dice < 5);
    if (dice < 70) return Free();
    if (dice < 87) return EndFence();
    if (dice < 89) return Surrender();
    if (dice < 95) return SetLimit();
    if (dice < 98) return Trim();
    ResetPeak();
  }

  void Check(uint32_t scope) {
    const mtier_usage figures = arena_.cache().Usage(kScopes[scope]);
    Account& account = accounts_[scope];
    account.peak = std::max(account.peak, Active(scope));
    const uint64_t granted =
        scope == kAll ? model_.leased[0] + model_.leased[1] : model_.leased[scope].load();
    const uint64_t leased = granted - Occupied(scope, true);
    EXPECT_EQ(figures.active_bytes, Active(scope));
    EXPECT_EQ(figures.peak_bytes, account.peak);
    EXPECT_EQ(figures.leased_bytes, leased);
    EXPECT_EQ(figures.cached_bytes, leased - Occupied(scope, false));
    EXPECT_LE(figures.cached_bytes, account.cache_limit);
    EXPECT_EQ(figures.memory_limit, account.memory_limit);
    EXPECT_EQ(figures.cache_limit, account.cache_limit);
  }

 private:
  uint64_t Below(uint64_t end) { return random_() % end; }
  static bool In(const Known& block, uint32_t scope) {
    return scope == kAll || block.place.bank_id == scope;
  }

  uint64_t Active(uint32_t scope) const {
    uint64_t bytes = 0;
    for (const Known& block : live_) {
      if (In(block, scope) && !block.place.dedicated) bytes += block.place.size;
    }
    return bytes;
  }

  std::vector<Known> All() const {
    std::vector<Known> all = live_;
    all.insert(all.end(), retiring_.begin(), retiring_.end());
    return all;
  }

  uint64_t Occupied(uint32_t scope, bool dedicated) const {
    std::set<const Segment*> seen;
    uint64_t bytes = 0;
    for (const Known& block : All()) {
      if (In(block, scope) && block.place.dedicated == dedicated &&
          seen.insert(block.place.segment).second) {
        bytes += block.place.segment->size();
      }
    }
    return bytes;
  }

  Known TakeAny(std::vector<Known>& from) {
    std::swap(from[Below(from.size())], from.back());
    Known taken = from.back();
    from.pop_back();
    return taken;
  }

  void Allocate(bool dedicated) {
    const uint32_t bank = Below(2);
    const uint64_t most = Below(2) == 0 ? 4 * kKiB : 24 * kMiB;
    const BlockRequest request = {
        .bank = *kScopes[bank], .size = Below(most), .dedicated = dedicated};
    const auto passes = [&](uint32_t scope) {
      return !dedicated && Active(scope) + request.size > accounts_[scope].memory_limit;
    };
    BlockId id = kNoBlock;
    try {
      id = arena_.chooser().Allocate(request);
    } catch (const Failure& failure) {
      EXPECT_EQ(failure.code(), Code::kOutOfMemory);
      const bool full = model_.capacity[1] - model_.leased[1] <
                        RoundUp(std::max<uint64_t>(request.size, 1), Heap::kAlignment);
      EXPECT_TRUE(full || passes(bank) || passes(1) || passes(kAll)) << failure.what();
      return;
    }
    const Arena::Location place = arena_.Locate(id);
    EXPECT_FALSE(passes(place.bank_id) || passes(kAll));
    EXPECT_EQ(place.size, request.size);
    EXPECT_EQ(place.dedicated, dedicated);
    EXPECT_LE(place.offset + place.size, place.segment->size());
    for (const Known& other : All()) {
      if (other.place.segment != place.segment) continue;
      EXPECT_FALSE(dedicated || other.place.dedicated);
      EXPECT_TRUE(other.place.offset + other.place.size <= place.offset ||
                  place.offset + place.size <= other.place.offset);
    }
    live_.push_back({id, place, nullptr});
  }

  // The surplus is released later only if the arena asks, so a missed request shows as a limit
  // passed.
  void Free() {
    if (live_.empty()) return;
    Known block = TakeAny(live_);
    std::vector<TransferPtr> fences;
    if (Below(3) == 0) {
      fences.push_back(block.fence = std::make_shared<Fence>());
      retiring_.push_back(block);
    }
    arena_.Free(block.id, fences);
  }

  void EndFence() {
    if (retiring_.empty()) return;
    TakeAny(retiring_).fence->MarkEnded();
    if (std::exchange(release_later_, false)) arena_.cache().ReleaseSurplus();
  }

  void Surrender() {
    const auto dedicated =
        std::ranges::find_if(live_, [](const Known& b) { return b.place.dedicated; });
    if (dedicated == live_.end()) return;
    EXPECT_EQ(arena_.Surrender(dedicated->id).get(), dedicated->place.segment);
    live_.erase(dedicated);
  }

  void SetLimit() {
    const uint32_t scope = Below(kScopes.size());
    const bool cache = Below(2) == 0;
    const uint64_t bytes = Below(2) == 0 ? kMaxBytes : Below(5) * 16 * kMiB;
    Account& account = accounts_[scope];
    EXPECT_EQ(arena_.cache().SetLimit(kScopes[scope],
                                      cache ? MTIER_CACHE_LIMIT : MTIER_MEMORY_LIMIT, bytes),
              std::exchange(cache ? account.cache_limit : account.memory_limit, bytes));
  }

  void Trim() {
    const SegmentCache::Scope scope = kScopes[Below(kScopes.size())];
    arena_.cache().Clear(scope);
    EXPECT_EQ(arena_.cache().Usage(scope).cached_bytes, 0U);
  }

  void ResetPeak() {
    const uint32_t scope = Below(kScopes.size());
    arena_.cache().ResetPeak(kScopes[scope]);
    for (uint32_t each = 0; each <= kAll; ++each) {
      if (scope == kAll || scope == each) accounts_[each].peak = 0;
    }
  }

  std::mt19937_64 random_{static_cast<uint64_t>(GetParam())};
  ModelSupplier model_;
  Arena arena_{model_, 0, Clock::duration::zero(), [this] { release_later_ = true; }};
  std::vector<Known> live_;
  std::vector<Known> retiring_;
  std::array<Account, 3> accounts_;
  bool release_later_ = false;
};

TEST_P(ArenaHistory, FiguresMatchTheBlocksAndNoLimitIsPassed) {
  for (int step = 0; step < kSteps && !HasFailure(); ++step) {
    SCOPED_TRACE(step);
    Step();
    for (uint32_t scope = 0; scope <= kAll; ++scope) Check(scope);
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, ArenaHistory, testing::Range(0, 20));

}  // namespace
}  // namespace mtier::client
