#include "client/engines/copy_pool.h"

#include <gtest/gtest.h>

#include <future>

#include "tests/client/bytes.h"

namespace mtier::client {
namespace {

constexpr uint64_t kShared = CopyPool::kLeastShared;

// Whether a batch copies every byte, and leaves alone those between its copies.
bool CopiesExactly(CopyPool& pool, const std::vector<uint64_t>& lengths, uint64_t seed) {
  constexpr uint64_t kGap = 3;
  uint64_t total = kGap;
  for (const uint64_t length : lengths) total += length + kGap;
  std::string from = test::Pattern(total, seed);
  std::string to(total, '-');
  std::string expected = to;
  std::vector<CopyPool::Copy> copies;
  for (uint64_t at = kGap; const uint64_t length : lengths) {
    copies.push_back(
        {reinterpret_cast<std::byte*>(&to[at]), reinterpret_cast<std::byte*>(&from[at]), length});
    expected.replace(at, length, from, at, length);
    at += length + kGap;
  }
  pool.Run(copies, Direction::kWrite);
  return to == expected;
}

class CopyPoolOf : public testing::TestWithParam<unsigned> {
 protected:
  CopyPool pool_{GetParam()};
};

TEST_P(CopyPoolOf, CopiesOddSizes) {
  for (const uint64_t size : std::vector<uint64_t>{1, 4095, 4097, kShared - 1, kShared, kShared + 1,
                                                   1 << 20, 3'000'017, (16 << 20) + 1}) {
    EXPECT_TRUE(CopiesExactly(pool_, {size}, size)) << size;
  }
}

TEST_P(CopyPoolOf, CopiesBatchesOfMixedSizes) {
  EXPECT_TRUE(CopiesExactly(pool_, {}, 0));
  EXPECT_TRUE(CopiesExactly(pool_, std::vector<uint64_t>(5000, 257), 1));
  EXPECT_TRUE(CopiesExactly(pool_, {0, 1, 2'000'003, 0, 0, 65536, 7, kShared, 0}, 2));
}

TEST_P(CopyPoolOf, ServesSeveralCallersAtOnce) {
  std::vector<std::future<void>> callers(4);
  for (uint64_t seed = 0; auto& caller : callers) {
    caller = std::async(std::launch::async, [this, first = seed += 100] {
      for (uint64_t i = first; i < first + 30; ++i) {
        EXPECT_TRUE(CopiesExactly(pool_, {kShared + i * 1021, i}, i));
      }
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Threads, CopyPoolOf, testing::Values(1, 2, 3, 8, 64));

}  // namespace
}  // namespace mtier::client
