#include "common/file_io.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "common/checksums.h"
#include "common/fd.h"
#include "tests/common/support.h"

namespace mtier::test {
namespace {

constexpr size_t kFileBytes = size_t{8} << 20;

struct alignas(kPageBytes) Buffer {
  std::byte bytes[kFileBytes];
};

// The parameter is 0 or O_DIRECT.
class FileIoTest : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    ASSERT_TRUE(file_) << ErrnoText(errno);
    for (size_t i = 0; i < kFileBytes; ++i) data_[i] = static_cast<std::byte>(i % 251 + 1);
    std::ranges::fill(back_, std::byte{0xff});
  }

  auto CachedPages() const {
    void* mapping = mmap(nullptr, kFileBytes, PROT_READ, MAP_SHARED, file_.get(), 0);
    std::vector<unsigned char> cached(kFileBytes / getpagesize());
    EXPECT_EQ(mincore(mapping, kFileBytes, cached.data()), 0);
    munmap(mapping, kFileBytes);
    return std::ranges::count_if(cached, [](unsigned char page) { return (page & 1) != 0; });
  }

  // In the build directory, since /tmp may be a tmpfs, which is nothing but page cache.
  const Fd file_{open(".", O_TMPFILE | O_RDWR | O_CLOEXEC | GetParam(), 0600)};
  const FileIo io_{file_.get()};
  const std::unique_ptr<Buffer[]> buffers_ = std::make_unique<Buffer[]>(2);
  const std::span<std::byte> data_ = buffers_[0].bytes;
  const std::span<std::byte> back_ = buffers_[1].bytes;
};

TEST_P(FileIoTest, PagesComeBackFromWhereTheyWerePut) {
  io_.WriteAt(kPageBytes, data_.subspan(kPageBytes));
  io_.WriteAt(0, data_.first(kPageBytes));
  io_.ReadAt(0, back_.first(3 * kPageBytes));
  io_.ReadAt(3 * kPageBytes, back_.subspan(3 * kPageBytes));
  EXPECT_TRUE(std::ranges::equal(back_, data_));
}

TEST_P(FileIoTest, WhatATruncatedFileLacksReadsAsZeros) {
  io_.WriteAt(0, data_.first(4 * kPageBytes));
  const auto read = back_.first(4 * kPageBytes);
  for (const size_t size : {8193, 8192, 4097, 4095, 512, 1, 0}) {
    ASSERT_EQ(ftruncate(file_.get(), static_cast<off_t>(size)), 0);
    std::ranges::fill(read, std::byte{0xff});
    io_.ReadAt(0, read);
    EXPECT_TRUE(std::ranges::equal(read.first(size), data_.first(size))) << size;
    EXPECT_EQ(std::ranges::count(read, std::byte{0}), read.size() - size) << size;
  }
}

TEST_P(FileIoTest, NothingStaysInThePageCache) {
  constexpr size_t kStep = 65 * kPageBytes;
  for (size_t at = 0; at < kFileBytes; at += kStep) {
    io_.WriteAt(at, data_.subspan(at, std::min(kStep, kFileBytes - at)));
  }
  EXPECT_EQ(CachedPages(), 0);
  for (size_t at = 0; at < kFileBytes / 2; at += kStep) io_.ReadAt(at, back_.first(kStep));
  io_.ReadAt(kPageBytes, back_.first(kPageBytes));
  EXPECT_EQ(CachedPages(), 0);
}

INSTANTIATE_TEST_SUITE_P(, FileIoTest, testing::Values(0, O_DIRECT),
                         [](const auto& flag) { return flag.param != 0 ? "Direct" : "Buffered"; });

TEST(FileIo, FailuresSayWhatToDo) {
  std::vector<std::byte> page(kPageBytes);
  const Fd full(open("/dev/full", O_WRONLY | O_CLOEXEC));
  const FileIo io(full.get());
  EXPECT_TRUE(Fails([&] { io.WriteAt(0, page); }, Code::kOutOfMemory, {"write", "is full"}));
  EXPECT_TRUE(Fails([&] { io.ReadAt(0, page); }, Code::kDataLoss, {"read", "dmesg"}));
}

}  // namespace
}  // namespace mtier::test
