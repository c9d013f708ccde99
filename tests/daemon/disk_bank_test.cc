#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>

#include "common/checksums.h"
#include "common/file_io.h"
#include "common/sizes.h"
#include "daemon/banks/disk/share_file.h"
#include "tests/common/support.h"
#include "tests/daemon/bank_contract.h"

namespace mtier::daemon {
namespace {

namespace fs = std::filesystem;

struct alignas(kPageBytes) Page {
  unsigned char bytes[kPageBytes];
  bool operator==(const Page&) const = default;
};

const fs::path& ContractDirectory() {
  static const test::TempDirectory directory;
  return directory.path();
}

void ReadAndWrite(const Handle& handle, uint64_t size, const Visit& visit) {
  const FileIo file(handle.descriptor.get());
  std::vector<Page> pages(size / kPageBytes);
  file.ReadAt(0, std::as_writable_bytes(std::span(pages)));
  const std::vector<Page> before = pages;
  visit({reinterpret_cast<unsigned char*>(pages.data()), size});
  if (pages != before) file.WriteAt(0, std::as_bytes(std::span(pages)));
}

uint64_t BytesInFiles() {
  const std::string inside = fs::canonical(ContractDirectory()) / "";
  uint64_t bytes = 0;
  for (const auto& entry : fs::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    struct stat file {};
    if (read_symlink(entry.path(), closed).string().starts_with(inside) &&
        stat(entry.path().c_str(), &file) == 0) {
      bytes += file.st_blocks * 512;
    }
  }
  return bytes;
}

std::string Spec() { return "kind=disk,path=" + ContractDirectory().string(); }

INSTANTIATE_TEST_SUITE_P(Disk, BankContract,
                         testing::Values(Subject{"plain", Spec, v1::HANDLE_TYPE_FILE, ReadAndWrite,
                                                 BytesInFiles}),
                         testing::PrintToStringParamName());

class DiskSegment : public testing::Test {
 protected:
  std::unique_ptr<Segment> Store(uint64_t serial) {
    std::unique_ptr<Segment> segment = bank_->Create(serial * kPageBytes, {});
    segment->Seal();
    segment->Store({.name = "w", .manifest = std::make_shared<std::string>(), .serial = serial});
    return segment;
  }

  static uint64_t SerialOf(const Segment& segment) {
    const Fd file = segment.Export(v1::HANDLE_TYPE_FILE).descriptor;
    fcntl(file.get(), F_SETFL, 0);
    return ReadRecord(file).record.serial;
  }

  test::TempDirectory directory_;
  std::unique_ptr<Bank> bank_ = StartBank("kind=disk,size=8MiB,path=" + directory_.path().string());
};

TEST_F(DiskSegment, HasNoNameAndIsInUseUntilItsLastDescriptorGoes) {
  const auto segment = bank_->Create(kMiB, {});
  for (int round = 0; round < 2; ++round) {
    Fd file = segment->Export(v1::HANDLE_TYPE_FILE).descriptor;
    struct stat status {};
    ASSERT_EQ(fstat(file.get(), &status), 0);
    EXPECT_EQ(status.st_mode & 0777, 0600);
    EXPECT_TRUE(fs::is_empty(directory_.path()));
    EXPECT_TRUE(segment->InUse());
    file.Reset();
    EXPECT_FALSE(segment->InUse());
  }
}

TEST_F(DiskSegment, AReplacedVersionStaysItselfAndCannotRemoveTheNewOne) {
  const auto older = Store(1);
  older->Pin();
  const auto newer = Store(2);
  older->Unstore();
  EXPECT_EQ(SerialOf(*older), 1);
  EXPECT_EQ(SerialOf(*newer), 2);
  newer->Pin();
  newer->Unstore();
  EXPECT_TRUE(fs::is_empty(directory_.path()));
  EXPECT_EQ(SerialOf(*newer), 2);
}

TEST(ShareFileNames, OnlyTheExactFormIsOurs) {
  const std::string name = ShareFileName(7, "w");
  EXPECT_TRUE(IsShareFileName(name));
  for (const std::string& other : std::vector<std::string>{
           "", "7", ".share", "7.share", "7-.share", name + ".bak", "a" + name, name.substr(1)}) {
    EXPECT_FALSE(IsShareFileName(other)) << other;
  }
}

}  // namespace
}  // namespace mtier::daemon
