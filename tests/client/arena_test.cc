#include "client/arena/arena.h"

#include <future>

#include "tests/client/model_supplier.h"
#include "tests/common/support.h"

namespace mtier::client {
namespace {

using namespace std::chrono_literals;
using test::Fails;

// Submits by calling a function of the test's.
class ModelEngine final : public Engine {
 public:
  explicit ModelEngine(std::function<TransferPtr()> submit) : submit_(std::move(submit)) {}
  TransferPtr Submit(Batch&) override { return submit_(); }

 private:
  std::function<TransferPtr()> submit_;
};

class ArenaTest : public testing::Test {
 protected:
  BlockId Allocate(uint64_t size) { return arena_.chooser().Allocate({"fast", size}); }
  uint32_t BankOf(BlockId id) { return arena_.Locate(id).bank_id; }
  // Returns what the batch was told to follow.
  std::vector<TransferPtr> Submit(BlockId id, const std::function<TransferPtr()>& submit) {
    ModelEngine engine(submit);
    char byte = 0;
    const mtier_span span = {id, 0, &byte, 1};
    Batch batch;
    arena_.order().Submit(engine, {&span, 1}, batch);
    return batch.after;
  }

  ModelSupplier model_;
  bool release_later_ = false;
  Arena arena_{model_, 0, 30s, [this] { release_later_ = true; }};
  const std::shared_ptr<Gate> gate_ = std::make_shared<Gate>();
};

TEST_F(ArenaTest, SegmentsGrowWithDemand) {
  model_.capacity[0] = 64 * kGiB;
  for (int i = 0; i < 4096; ++i) Allocate(kMiB);
  const mtier_usage usage = arena_.cache().Usage("fast");
  EXPECT_EQ(usage.active_bytes, 4 * kGiB);
  EXPECT_EQ(usage.leased_bytes, model_.leased[0]);
  EXPECT_LE(usage.leased_bytes, 6 * kGiB);
  EXPECT_LE(usage.leases_taken, 20U);
}

TEST_F(ArenaTest, AWarmCacheAsksForNothing) {
  EXPECT_EQ(arena_.chooser().AllocateCached({"fast", 1}), kNoBlock);
  arena_.Free(Allocate(8 * kMiB), {});
  for (uint64_t size = 0; size < 8 * kMiB; size = size * 2 + 1) arena_.Free(Allocate(size), {});
  EXPECT_EQ(model_.orders, 1);
}

TEST_F(ArenaTest, OverflowsAndReturnsToTheFirstBank) {
  model_.capacity[1] = 64 * kMiB;
  const BlockId first = Allocate(64 * kMiB);
  EXPECT_EQ(BankOf(Allocate(kMiB)), 1U);
  arena_.Free(first, {});
  EXPECT_EQ(BankOf(Allocate(kMiB)), 0U);
}

TEST_F(ArenaTest, ReturnsToTheFirstBankOnceAnotherClientLeavesIt) {
  model_.capacity[1] = 64 * kMiB;
  model_.leased[0] = 64 * kMiB;
  const auto probe = [&] {
    const BlockId id = Allocate(kMiB);
    const uint32_t bank = BankOf(id);
    arena_.Free(id, {});
    return bank;
  };
  EXPECT_EQ(probe(), 1U);
  model_.leased[0] = 0;
  for (const Deadline give_up = Clock::now() + 30s; probe() != 0;) ASSERT_LT(Clock::now(), give_up);
}

TEST_F(ArenaTest, AnExactAllocationNeverOverflows) {
  model_.capacity[1] = kGiB;
  arena_.chooser().Allocate({"fast", kMiB, kHost, true});
  EXPECT_EQ(model_.leased[0], kMiB);
  EXPECT_TRUE(Fails(
      [&] {
        arena_.chooser().Allocate({"fast", 64 * kMiB, kHost, true});
      },
      Code::kOutOfMemory, {}));
}

TEST_F(ArenaTest, TrimGivesUpOnlyEmptySegmentsOfTheBanksNamed) {
  model_.capacity[1] = 64 * kMiB;
  Allocate(16 * kMiB);
  arena_.Free(Allocate(32 * kMiB), {});
  arena_.Free(arena_.chooser().Allocate({"slow", 16 * kMiB}), {});
  arena_.cache().Trim({0});
  EXPECT_EQ(model_.leased[0], 16 * kMiB);
  EXPECT_EQ(model_.leased[1], 16 * kMiB);
}

TEST_F(ArenaTest, ATrimDoesNotEndWhileAnotherIsStillReleasing) {
  arena_.Free(Allocate(kMiB), {});
  model_.before_release = [gate = gate_] { gate->Await(Deadline::max()); };
  auto first = std::async(std::launch::async, [&] { arena_.cache().Trim({0}); });
  EXPECT_TRUE(gate_->AwaitWaiter());
  auto second = std::async(std::launch::async, [&] { arena_.cache().Trim({0}); });
  EXPECT_EQ(second.wait_for(50ms), std::future_status::timeout);
  gate_->Open();
  second.get();
  EXPECT_EQ(model_.leased[0], 0U);
  first.get();
}

TEST_F(ArenaTest, ABegunTrimFollowsOnlyTheTransfersThatItFound) {
  const BlockId held = Allocate(16 * kMiB);
  const BlockId later = Allocate(16 * kMiB);
  arena_.Free(Allocate(32 * kMiB), {});
  arena_.Free(held, {gate_});
  const auto is_over = arena_.cache().BeginTrim({0});
  EXPECT_EQ(model_.leased[0], 32 * kMiB);
  arena_.Free(later, {std::make_shared<Gate>()});
  gate_->Open();
  EXPECT_TRUE(is_over());
  EXPECT_EQ(model_.leased[0], 16 * kMiB);
}

TEST_F(ArenaTest, ARetiringBlockIsNeitherReusedNorTrimmed) {
  const BlockId id = Allocate(16 * kMiB);
  Submit(id, [&] { return gate_; });
  const auto fence = std::make_shared<Gate>();
  arena_.Free(id, {fence});
  EXPECT_EQ(arena_.cache().Usage("fast").active_bytes, 0U);
  EXPECT_EQ(arena_.Transfers().size(), 2U);
  fence->Open();
  EXPECT_EQ(arena_.chooser().AllocateCached({"fast", 1}), kNoBlock);
  arena_.cache().Trim({0});
  EXPECT_EQ(model_.leased[0], 16 * kMiB);
  gate_->Open();
  EXPECT_NE(arena_.chooser().AllocateCached({"fast", 16 * kMiB}), kNoBlock);
}

TEST_F(ArenaTest, AFullBankWaitsForWhicheverBlockRetiresFirst) {
  const BlockId stuck = Allocate(32 * kMiB);
  const BlockId other = Allocate(32 * kMiB);
  const Segment* segment = arena_.Locate(other).segment;
  const auto later = std::make_shared<Gate>();
  arena_.Free(stuck, {gate_});
  arena_.Free(other, {later});
  auto waiter = std::async(std::launch::async, [&] { return Allocate(32 * kMiB); });
  EXPECT_TRUE(gate_->AwaitWaiter());
  later->Open();
  EXPECT_EQ(arena_.Locate(waiter.get()).segment, segment);
}

TEST_F(ArenaTest, AFullBankRefusesWhenItsTimeOutHasPassed) {
  Arena impatient(model_, 1, 20ms);
  impatient.Free(impatient.chooser().Allocate({"fast", 64 * kMiB}), {gate_});
  EXPECT_TRUE(Fails(
      [&] {
        impatient.chooser().Allocate({"fast", 1});
      },
      Code::kOutOfMemory, {"full"}));
}

TEST_F(ArenaTest, ABankFullOfLiveBlocksIsAskedOnce) {
  Allocate(64 * kMiB);
  EXPECT_TRUE(Fails([&] { Allocate(1); }, Code::kOutOfMemory, {"full"}));
  EXPECT_EQ(model_.orders, 2);
}

TEST_F(ArenaTest, FreeingWithinACacheLimitLeavesNothingToDo) {
  arena_.cache().SetLimit(std::nullopt, MTIER_CACHE_LIMIT, 16 * kMiB);
  Allocate(16 * kMiB);
  arena_.Free(Allocate(16 * kMiB), {});
  arena_.Free(Allocate(16 * kMiB), {gate_});
  arena_.cache().ReleaseSurplus();
  EXPECT_FALSE(release_later_);
  EXPECT_EQ(model_.leased[0], 32 * kMiB);
  // Together with the one that is retiring, this passes the limit.
  arena_.Free(Allocate(16 * kMiB), {});
  EXPECT_TRUE(release_later_);
}

TEST_F(ArenaTest, AnOverflowThatALimitRefusesKeepsNoSegment) {
  model_.capacity = {0, 64 * kMiB};
  arena_.cache().SetLimit("slow", MTIER_MEMORY_LIMIT, kMiB);
  arena_.cache().SetLimit("slow", MTIER_CACHE_LIMIT, 0);
  EXPECT_TRUE(Fails([&] { Allocate(2 * kMiB); }, Code::kOutOfMemory, {"slow", "memory limit"}));
  EXPECT_EQ(model_.leased[1], 0U);
}

TEST_F(ArenaTest, ReservingMoreThanMayBeCachedIsRefused) {
  arena_.cache().SetLimit("fast", MTIER_CACHE_LIMIT, kMiB);
  const auto reserve = [&](uint64_t size) {
    arena_.chooser().Allocate({"fast", size, kHost, true});
  };
  EXPECT_TRUE(Fails([&] { reserve(2 * kMiB); }, Code::kOutOfMemory, {"cache limit"}));
  EXPECT_EQ(model_.orders, 0);
  reserve(kMiB);
  EXPECT_EQ(model_.leased[0], kMiB);
}

TEST_F(ArenaTest, ABanksLimitsOutliveSegmentsThatEndWithTheDaemon) {
  model_.mortal = true;
  arena_.cache().SetLimit("fast", MTIER_MEMORY_LIMIT, kMiB);
  arena_.cache().SetLimit("fast", MTIER_CACHE_LIMIT, 32 * kMiB);
  arena_.Free(Allocate(kMiB), {});
  ++model_.epoch;
  arena_.banks().AbandonLost();
  EXPECT_TRUE(Fails([&] { Allocate(2 * kMiB); }, Code::kOutOfMemory, {"memory limit"}));
  EXPECT_EQ(arena_.cache().Usage("fast").cache_limit, 32 * kMiB);
}

TEST_F(ArenaTest, RefusesStaleAndForeignIds) {
  const BlockId stale = Allocate(1);
  arena_.Free(stale, {});
  const BlockId live = Allocate(1);
  EXPECT_TRUE(Fails([&] { arena_.Free(stale, {}); }, Code::kInvalidArgument, {"freed"}));
  Arena other(model_, 1, 30s);
  for (const BlockId id : {other.chooser().Allocate({"fast", 1}), kNoBlock, ~kNoBlock}) {
    EXPECT_TRUE(Fails([&] { arena_.Free(id, {}); }, Code::kInvalidArgument, {"not this client's"}));
  }
  EXPECT_EQ(arena_.Locate(live).size, 1U);
}

TEST_F(ArenaTest, AnIdDoesNotNameAPlace) {
  const BlockId first = Allocate(kMiB);
  const Arena::Location before = arena_.Locate(first);
  arena_.Free(first, {gate_});
  // The row is free at once, though its place is still retiring.
  const BlockId second = Allocate(kMiB);
  EXPECT_EQ(second % kMaxBlocks, first % kMaxBlocks);
  EXPECT_NE(second, first);
  EXPECT_NE(arena_.Locate(second).offset, before.offset);
}

TEST_F(ArenaTest, ARefusedSubmissionLeavesTheBlocksOrderAsItWas) {
  const BlockId id = Allocate(1);
  Submit(id, [&] { return gate_; });
  const auto refuse = []() -> TransferPtr { Fail(Code::kUnsupported, "no"); };
  EXPECT_TRUE(Fails([&] { Submit(id, refuse); }, Code::kUnsupported, {}));
  EXPECT_EQ(Submit(id, [] { return nullptr; }), std::vector<TransferPtr>{gate_});
}

TEST_F(ArenaTest, NothingSlipsInWhileATransferIsBeingStarted) {
  for (const bool frees : {false, true}) {
    const BlockId id = Allocate(1);
    auto started = std::make_shared<Gate>();
    std::future<void> rival;
    Submit(id, [&] {
      rival = std::async(std::launch::async, [&] {
        if (frees) return arena_.Free(id, {});
        EXPECT_EQ(Submit(id, [] { return nullptr; }), std::vector<TransferPtr>{started});
      });
      EXPECT_EQ(rival.wait_for(50ms), std::future_status::timeout);
      return started;
    });
    rival.get();
  }
}

}  // namespace
}  // namespace mtier::client
