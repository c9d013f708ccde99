#include <sys/stat.h>

#include <filesystem>
#include <optional>
#include <thread>

#include "common/clock.h"
#include "common/mapping.h"
#include "tests/daemon/bank_contract.h"

namespace mtier::daemon {
namespace {

void Map(const Handle& handle, uint64_t size, const Visit& visit) {
  const Mapping mapping(handle.descriptor.get(), size);
  visit({reinterpret_cast<unsigned char*>(mapping.data()), size});
}

uint64_t BytesInMemfds() {
  uint64_t bytes = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    struct stat file {};
    std::error_code closed;
    if (read_symlink(entry.path(), closed).string().starts_with("/memfd:mtier") &&
        stat(entry.path().c_str(), &file) == 0) {
      bytes += file.st_blocks * 512;
    }
  }
  return bytes;
}

Subject Host(const char* name, const char* spec) {
  return {name, [spec] { return spec; }, v1::HANDLE_TYPE_MEMFD, Map, BytesInMemfds};
}

// With no reserve, which would take memory while a test counts it.
INSTANTIATE_TEST_SUITE_P(Host, BankContract,
                         testing::Values(Host("plain", "kind=host,reserve=0"),
                                         Host("small_pages", "kind=host,reserve=0,huge_pages=off"),
                                         Host("on_a_node", "kind=host,reserve=0,numa_node=0")),
                         testing::PrintToStringParamName());

TEST(HostReserve, GivesWayAlsoWhileItIsBeingFaulted) {
  const auto bank = StartBank("kind=host,size=1GiB,reserve=256MiB");
  const Deadline give_up = Clock::now() + std::chrono::minutes(5);
  while (BytesInMemfds() == 0 && Clock::now() < give_up) std::this_thread::yield();
  ASSERT_GT(BytesInMemfds(), 0);
  bank->Shed();
  EXPECT_EQ(BytesInMemfds(), 0);
}

class HostSegment : public testing::Test {
 protected:
  std::unique_ptr<Bank> bank_ = StartBank("kind=host,size=8MiB,reserve=0");
  std::unique_ptr<Segment> segment_ = bank_->Create(kMiB, {});
  Fd memfd_ = segment_->Export(v1::HANDLE_TYPE_MEMFD).descriptor;
};

TEST_F(HostSegment, IsInUseUntilItsLastMappingGoes) {
  std::optional<Mapping> mapping(std::in_place, memfd_.get(), kMiB);
  memfd_.Reset();
  EXPECT_TRUE(segment_->InUse());
  mapping.reset();
  EXPECT_FALSE(segment_->InUse());
}

TEST_F(HostSegment, CannotBeResizedNorOpenedByOtherUsers) {
  EXPECT_NE(ftruncate(memfd_.get(), 0), 0);
  EXPECT_NE(ftruncate(memfd_.get(), 2 * kMiB), 0);
  struct stat file {};
  ASSERT_EQ(fstat(memfd_.get(), &file), 0);
  EXPECT_EQ(file.st_mode & 0777, 0600);
}

}  // namespace
}  // namespace mtier::daemon
