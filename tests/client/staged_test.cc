// The staged pipeline, over a store in memory that the test can hold, damage and watch.
#include <gtest/gtest.h>

#include <cstring>
#include <random>

#include "client/engines/chunks.h"
#include "client/engines/cpu_engine.h"
#include "client/engines/staged_engine.h"
#include "tests/client/bytes.h"
#include "tests/client/model_supplier.h"

namespace mtier::client {
namespace {

using namespace std::chrono_literals;
using test::Pattern;
using Purpose = StagedSegment::Purpose;

constexpr uint64_t kPage = kPageBytes;
constexpr uint64_t kSegmentBytes = 64 * kPage;
constexpr StagedEngine::Tuning kTuning = {.workers = 3, .chunk_bytes = 4 * kPage};

// What outlives a segment.
struct Drive {
  std::string bytes = std::string(WithChecksums(kSegmentBytes), '\0');
  Store::Traits traits = {.place = "the model"};
  std::function<void()> before = [] {};
  /// So many more reads come back with a byte flipped.
  std::atomic<int> bad_reads = 0;
  std::atomic<int> requests = 0;
};

class ModelStore final : public Store {
 public:
  explicit ModelStore(Drive& drive) : drive_(drive) {}

  const Traits& traits() const override { return drive_.traits; }

  void ReadAt(std::span<const PageRange> ranges, std::span<std::byte> to,
              std::optional<uint64_t>) override {
    Visit(ranges, [&](char* stored, uint64_t at, uint64_t n) { std::memcpy(&to[at], stored, n); });
    if (drive_.bad_reads-- > 0) to.back() ^= std::byte{1};
  }

  void WriteAt(std::span<const PageRange> ranges, std::span<const std::byte> from,
               std::span<Checksum>, bool) override {
    Visit(ranges,
          [&](char* stored, uint64_t at, uint64_t n) { std::memcpy(stored, &from[at], n); });
  }

 private:
  void Visit(std::span<const PageRange> ranges, const auto& copy) {
    ++drive_.requests;
    drive_.before();
    uint64_t at = 0;
    for (const PageRange& range : ranges) {
      EXPECT_EQ((range.offset | range.length) % kPage, 0U);
      copy(&drive_.bytes.at(range.offset), at, range.length);
      at += range.length;
    }
    EXPECT_LE(at, kTuning.chunk_bytes);
  }

  Drive& drive_;
};

std::unique_ptr<StagedSegment> Open(Drive& drive, Purpose purpose = Purpose::kBlocks) {
  return std::make_unique<StagedSegment>(nullptr, drive.bytes.size(), purpose,
                                         std::make_unique<ModelStore>(drive));
}

Piece At(Segment& segment, uint64_t offset, std::string& bytes, bool ends_block = false) {
  return {&segment, offset, reinterpret_cast<std::byte*>(bytes.data()), bytes.size(), ends_block};
}

class Staged : public testing::Test {
 protected:
  TransferPtr Start(Direction direction, std::vector<Piece> pieces,
                    std::vector<TransferPtr> after = {}) {
    Batch batch{.direction = direction, .pieces = std::move(pieces), .after = std::move(after)};
    return engine_.Submit(batch);
  }

  /// How it failed, if it did.
  static std::optional<Code> Outcome(const TransferPtr& transfer) {
    EXPECT_TRUE(transfer->Await(Clock::now() + 30s));
    return transfer->failure() != nullptr ? std::optional(transfer->failure()->code())
                                          : std::nullopt;
  }

  void Write(uint64_t offset, std::string bytes, bool ends_block = false) {
    EXPECT_FALSE(Outcome(Start(Direction::kWrite, {At(*segment_, offset, bytes, ends_block)})));
  }

  /// Empty if it is damaged.
  std::string Read(uint64_t offset, uint64_t length) {
    std::string bytes(length, '-');
    const auto failure = Outcome(Start(Direction::kRead, {At(*segment_, offset, bytes)}));
    EXPECT_EQ(failure.value_or(Code::kDataLoss), Code::kDataLoss);
    return failure ? "" : bytes;
  }

  Drive drive_;
  std::unique_ptr<StagedSegment> segment_ = Open(drive_);
  CpuEngine host_{1};
  StagedEngine engine_{kTuning, host_, host_};
};

TEST_F(Staged, RandomBatchesOfPartsAgreeWithPlainMemory) {
  std::mt19937_64 random(4);  // NOLINT(cert-msc51-cpp)
  std::string model = Pattern(kSegmentBytes, 0);
  Write(0, model);
  for (uint64_t round = 1; round < 400; ++round) {
    drive_.traits.takes_any_address = round % 4 >= 2;
    const bool writes = round % 2 == 1;
    const uint64_t scale = uint64_t{16} << random() % 12;
    std::deque<std::string> buffers;
    std::vector<Piece> pieces;
    for (uint64_t at = random() % scale; at < kSegmentBytes;
         at += random() % 2 * (random() % scale)) {
      const uint64_t length = std::min(1 + random() % scale, kSegmentBytes - at);
      pieces.push_back(At(*segment_, at, buffers.emplace_back(Pattern(length, random()))));
      if (writes) model.replace(at, length, buffers.back());
      at += length;
    }
    std::ranges::shuffle(pieces, random);
    ASSERT_FALSE(Outcome(Start(writes ? Direction::kWrite : Direction::kRead, pieces)));
    for (const Piece& piece : pieces) {
      ASSERT_EQ(std::memcmp(piece.pointer, &model[piece.offset], piece.length), 0) << round;
    }
  }
  EXPECT_TRUE(Read(0, kSegmentBytes) == model);
}

TEST_F(Staged, NeighboursShareARequest) {
  std::string bytes = Pattern(100, 1);
  std::vector<Piece> pieces;
  pieces.reserve(8);
  for (uint64_t page = 0; page < 8; ++page)
    pieces.push_back(At(*segment_, page * kPage, bytes, true));
  EXPECT_FALSE(Outcome(Start(Direction::kWrite, pieces)));
  EXPECT_EQ(drive_.requests, 2);
}

TEST_F(Staged, NothingLeftInABufferIsStored) {
  Write(0, std::string(16 * kPage, 's'));
  Write(20 * kPage + 5, "part");
  Write(30 * kPage, "end", true);
  EXPECT_EQ(drive_.bytes.find('s', 16 * kPage), std::string::npos);
}

TEST_F(Staged, DamageSpoilsItsOwnPageAlone) {
  const std::string stored = Pattern(3 * kPage, 1);
  Write(0, stored);
  drive_.bytes[kPage + 7] ^= 1;
  EXPECT_EQ(Read(kPage + 100, 1), "");
  EXPECT_TRUE(Read(0, kPage) + Read(2 * kPage, kPage) ==
              stored.substr(0, kPage) + stored.substr(2 * kPage));
}

TEST_F(Staged, APartialWriteDoesNotBlessDamageBesideIt) {
  Write(0, Pattern(kPage, 1));
  drive_.bytes[7] ^= 1;
  std::string patch = "patch";
  EXPECT_EQ(Outcome(Start(Direction::kWrite, {At(*segment_, 100, patch)})), Code::kDataLoss);
  EXPECT_EQ(Read(0, kPage), "");
}

TEST_F(Staged, AWriteThatTheDriveDroppedIsNoticed) {
  Write(0, Pattern(kPage, 1));
  const std::string before = drive_.bytes;
  Write(0, Pattern(kPage, 2));
  drive_.bytes = before;
  EXPECT_EQ(Read(0, kPage), "");
}

TEST_F(Staged, PassingDamageIsReadAgainButNotForEver) {
  Write(0, Pattern(kPage, 1));
  drive_.bad_reads = 2;
  EXPECT_TRUE(Read(0, kPage) == Pattern(kPage, 1));
  drive_.bad_reads = 100;
  EXPECT_EQ(Read(0, kPage), "");
  EXPECT_GT(drive_.bad_reads, 90);
}

TEST_F(Staged, AShareCarriesItsChecksums) {
  segment_ = Open(drive_, Purpose::kPublishing);
  Write(kPage, Pattern(2 * kPage, 1));
  segment_->Seal();
  drive_.bytes[2 * kPage] ^= 1;
  segment_ = Open(drive_, Purpose::kAttached);
  drive_.bad_reads = 1;  // of the checksums
  EXPECT_TRUE(Read(0, 2 * kPage) ==
              std::string(kPage, '\0') + Pattern(2 * kPage, 1).substr(0, kPage));
  EXPECT_EQ(Read(2 * kPage, 1), "");
}

TEST_F(Staged, AFailedTransferEndsOnlyWhenAllItsWorkersHaveStopped) {
  Gate gate;
  std::atomic<bool> first = true;
  drive_.before = [&] {
    if (first.exchange(false)) return void(gate.Await(Deadline::max()));
    Fail(Code::kOutOfMemory, "the drive is full");
  };
  std::string bytes = Pattern(kSegmentBytes, 1);
  const TransferPtr write = Start(Direction::kWrite, {At(*segment_, 0, bytes)});
  while (write->failure() == nullptr) std::this_thread::yield();
  EXPECT_FALSE(write->Await(Clock::now() + 15ms));
  gate.Open();
  EXPECT_EQ(Outcome(write), Code::kOutOfMemory);
}

TEST_F(Staged, AStuckDriveHoldsUpNoOther) {
  Gate gate;
  Drive stuck{.traits = {.place = "another"}, .before = [&] { gate.Await(Deadline::max()); }};
  const auto other = Open(stuck);
  std::string bytes = Pattern(kSegmentBytes, 1);
  const TransferPtr held = Start(Direction::kWrite, {At(*other, 0, bytes)});
  EXPECT_TRUE(gate.AwaitWaiter());
  Write(0, bytes);
  EXPECT_FALSE(held->Poll());
  gate.Open();
  EXPECT_FALSE(Outcome(held));
}

TEST_F(Staged, AFailureRunsDownALongChain) {
  const auto gate = std::make_shared<Gate>();
  std::string byte = "x";
  TransferPtr last = gate;
  for (int i = 0; i < 20'000; ++i) {
    Batch batch{.pieces = {At(*segment_, 0, byte)}, .after = {last}, .sources = {last}};
    last = engine_.Submit(batch);
  }
  gate->MarkFailed(Failure(Code::kInternal, "no"));
  gate->Open();
  ASSERT_EQ(Outcome(last), Code::kDataLoss);
  EXPECT_LT(std::strlen(last->failure()->what()), 100U);
  EXPECT_EQ(drive_.requests, 0);
}

TEST_F(Staged, ATransferThatWaitsTakesNoWorker) {
  const auto gate = std::make_shared<Gate>();
  std::string bytes = Pattern(kSegmentBytes / 2, 1);
  const TransferPtr held = Start(Direction::kWrite, {At(*segment_, 0, bytes)}, {gate});
  Write(kSegmentBytes / 2, "x");
  EXPECT_EQ(drive_.requests, 1);
  gate->Open();
  EXPECT_FALSE(Outcome(held));
}

}  // namespace
}  // namespace mtier::client
