// The engine contract: casting while copying.
#include <cmath>
#include <cstring>

#include "tests/client/contract.h"

namespace mtier::test {
namespace {

// Whole numbers of at most four bits, times powers of two: each narrow form holds them exactly.
std::string Floats(uint64_t count) {
  std::string bytes(4 * count, '\0');
  for (uint64_t i = 0; i < count; ++i) {
    const float value =
        std::ldexp(static_cast<float>(i * 7 % 23) - 11, static_cast<int>(i / 240 % 61) - 30);
    std::memcpy(&bytes[4 * i], &value, 4);
  }
  return bytes;
}

uint64_t ScaledBytes(uint64_t count) { return count + (count + 239) / 240 * 16; }

TEST_P(Contract, ACastStoresNarrowElementsAndWidensThemAgain) {
  for (const uint64_t count : std::vector<uint64_t>{1, 4097, 2 * kMiB + 301}) {
    const std::string floats = Floats(count);
    std::string halves(2 * count, '\0');
    for (uint64_t i = 0; i < count; ++i) floats.copy(&halves[2 * i], 2, 4 * i + 2);
    const Buffer from(device_, floats);
    const Buffer to(device_, 4 * count + 1);
    const Where casting = from.where().Casting(MTIER_FLOAT32, MTIER_BFLOAT16);
    Block block = Allocate(2 * count);
    const Transfer write = block.WriteAsync(from.pointer(), casting);
    block.Read(to.pointer(), casting);
    EXPECT_TRUE(to.Get() == floats + '-') << count;
    std::string stored(2 * count, '-');
    block.Read(stored.data());
    EXPECT_TRUE(stored == halves) << count;
  }
}

TEST_P(Contract, ScaledFp8IsTheSameBytesWhoeverWritesIt) {
  for (const uint64_t count : std::vector<uint64_t>{1, 239, 240, 241, 4 * kMiB + 7}) {
    const std::string floats = Floats(count);
    const Buffer from(device_, floats);
    const Buffer to(device_, 4 * count + 1);
    const Where casting = from.where().Casting(MTIER_FLOAT32, MTIER_SCALED_FP8);
    Block own = Allocate(ScaledBytes(count));
    Block hosts = Allocate(own.size());
    own.Write(from.pointer(), casting);
    hosts.Write(floats.data(), Where().Casting(MTIER_FLOAT32, MTIER_SCALED_FP8));
    std::string one(own.size(), '1');
    std::string other(own.size(), '2');
    own.Read(one.data());
    hosts.Read(other.data());
    EXPECT_TRUE(one == other) << count;
    hosts.Read(to.pointer(), casting);
    EXPECT_TRUE(to.Get() == floats + '-') << count;
  }
}

TEST_P(Contract, ACastTakesABatchOfPartsOfBlocks) {
  constexpr uint64_t kCount = 300'000;
  const Buffer from(device_, Floats(kCount));
  const Buffer to(device_, 4 * kCount);
  const Where casting = from.where().Casting(MTIER_FLOAT32, MTIER_BFLOAT16);
  const Block block = Allocate(2 * kCount);
  std::vector<mtier_span> spans;
  for (uint64_t at = 0, count = 1; at < kCount; at += count, count = count * 3 + 1) {
    spans.push_back(block.Span(from.pointer() + 4 * at, 2 * at, 2 * std::min(count, kCount - at)));
  }
  client_->WriteAsync(spans, casting).Wait();
  block.Read(to.pointer(), casting);
  EXPECT_TRUE(to.Get() == from.Get());
}

TEST_P(Contract, AWrongCastCopiesNothing) {
  const Block block = Stored(*client_, 1000, 1);
  const Buffer from(device_, 8000);
  const auto refused = [&](const mtier_span& span, mtier_dtype own, mtier_dtype stored,
                           std::string_view why) {
    return Gives([&] { client_->WriteAsync({span}, from.where().Casting(own, stored)).Wait(); },
                 MTIER_INVALID_ARGUMENT, why);
  };
  const mtier_span whole = block.Span(from.pointer());
  EXPECT_TRUE(refused(whole, MTIER_FLOAT16, MTIER_FLOAT32, "narrower"));
  EXPECT_TRUE(refused(whole, MTIER_INT32, MTIER_INT8, "floating"));
  EXPECT_TRUE(refused(whole, MTIER_FLOAT32, MTIER_OPAQUE, "floating"));
  EXPECT_TRUE(refused(block.Span(from.pointer() + 2), MTIER_FLOAT32, MTIER_FLOAT16, "aligned"));
  EXPECT_TRUE(refused(block.Span(from.pointer(), 1, 2), MTIER_FLOAT32, MTIER_FLOAT16, "whole"));
  EXPECT_TRUE(
      refused(block.Span(from.pointer(), 16, 256), MTIER_FLOAT32, MTIER_SCALED_FP8, "whole"));
  EXPECT_TRUE(
      refused(block.Span(from.pointer(), 0, 260), MTIER_FLOAT32, MTIER_SCALED_FP8, "whole"));
  EXPECT_TRUE(Holds(block, 1));
}

}  // namespace
}  // namespace mtier::test
