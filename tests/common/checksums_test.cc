#include "common/checksums.h"

#include <gtest/gtest.h>

#include <array>
#include <vector>

namespace mtier {
namespace {

// Files hold these values, so they may never change. They are those of Python's xxhash.
TEST(Checksums, AreTheLowHalvesOfXxh3) {
  std::vector<std::byte> pages(2 * kPageBytes);
  for (size_t i = 0; i < pages.size(); ++i) pages[i] = static_cast<std::byte>(i % 251);
  EXPECT_EQ(Hash(""), 0x2d06800538d394c2U);
  EXPECT_EQ(Hash(std::span(pages).first(kPageBytes)), 0x7135ffa504f1bc71U);
  std::array<Checksum, 2> checksums{};
  ChecksumPages(pages.data(), checksums);
  EXPECT_EQ(checksums, (std::array<Checksum, 2>{0x4f1bc71, 0xb8767f94}));
  EXPECT_EQ(Digest(checksums), 0x1038088d28946306U);
}

TEST(Checksums, APageOfZerosDoesNotMatchAChecksumOfZero) {
  const std::vector<std::byte> page(kPageBytes);
  std::array<Checksum, 1> checksum{};
  ChecksumPages(page.data(), checksum);
  EXPECT_EQ(checksum[0], 0x48c689baU);
}

TEST(Checksums, TakeAPageForEach1024) {
  EXPECT_EQ(WithChecksums(0), 0U);
  EXPECT_EQ(WithChecksums(1), 2 * kPageBytes);
  EXPECT_EQ(WithChecksums(1024 * kPageBytes), 1025 * kPageBytes);
  EXPECT_EQ(WithChecksums(1024 * kPageBytes + 1), 1027 * kPageBytes);
}

TEST(Checksums, AddingAndRemovingThemUndoEachOther) {
  for (const uint64_t first : {uint64_t{1}, uint64_t{1} << 20, uint64_t{1} << 38}) {
    for (uint64_t pages = first; pages < first + 5000; ++pages) {
      const uint64_t bytes = pages * kPageBytes;
      ASSERT_EQ(WithoutChecksums(WithChecksums(bytes)), bytes);
      ASSERT_EQ(WithChecksums(bytes - kPageBytes + 1), WithChecksums(bytes));
      // A segment of any size holds the most data that leaves room for its checksums.
      const uint64_t data = WithoutChecksums(bytes);
      ASSERT_LE(WithChecksums(data), bytes);
      ASSERT_GT(WithChecksums(data + 1), bytes);
    }
  }
}

}  // namespace
}  // namespace mtier
