#include "client/kernels/cache.h"

#include <gtest/gtest.h>
#include <sys/stat.h>

#include <fstream>

#include "client/kernels/device/arguments.cuh"
#include "tests/common/support.h"

namespace mtier::kernels {
namespace {

namespace fs = std::filesystem;

class Cache : public testing::Test {
 protected:
  Cache() { setenv("MTIER_KERNEL_CACHE", path_.c_str(), 1); }
  ~Cache() override { unsetenv("MTIER_KERNEL_CACHE"); }

  std::vector<fs::path> Files() const {
    if (!fs::exists(path_)) return {};
    return {fs::directory_iterator(path_), {}};
  }

  // Whether building it again leaves its file as it is.
  bool Hits(const Image& expected) {
    const fs::path kept = directory_.path() / "kept";
    fs::remove(kept);
    fs::create_hard_link(Files().at(0), kept);
    const Image image = Build(program_, 90);
    EXPECT_EQ(image.signature, expected.signature);
    EXPECT_TRUE(image.bytes == expected.bytes);
    return fs::equivalent(kept, Files().at(0));
  }

  const test::TempDirectory directory_;
  const fs::path path_ = directory_.path() / "not/yet made";
  const Program program_ = CopyProgram(16);
};

TEST_F(Cache, KeepsOneFileForEachTextAndArchitecture) {
  EXPECT_TRUE(Hits(Build(program_, 90)));
  Build(program_, 80);
  Build(CopyProgram(8), 90);
  EXPECT_EQ(Files().size(), 3U);
}

TEST_F(Cache, ADamagedFileIsCompiledAnew) {
  const Image image = Build(program_, 90);
  for (const int offset : {8, 500}) {
    std::fstream(Files().at(0), std::ios::in | std::ios::out).seekp(offset).write("\1\2\3", 3);
    EXPECT_FALSE(Hits(image));
  }
  for (const int size : {0, 1000}) {
    fs::resize_file(Files().at(0), size);
    EXPECT_FALSE(Hits(image));
  }
  EXPECT_TRUE(Hits(image));
}

TEST_F(Cache, AFileThatOthersMayWriteIsNotTrusted) {
  const Image image = Build(program_, 90);
  chmod(Files().at(0).c_str(), 0666);
  EXPECT_FALSE(Hits(image));
}

TEST_F(Cache, WorksWhereItCannotBeWritten) {
  setenv("MTIER_KERNEL_CACHE", "/dev/null/cache", 1);
  EXPECT_EQ(device::Signature{Build(program_, 90).signature}.bytes(1), 16);
}

TEST_F(Cache, TextThatIncludesAFileSeesItChange) {
  const fs::path header = directory_.path() / "type.h";
  const Program program = ElementwiseProgram(" #  include \"" + header.native() +
                                             "\"\nvoid element(int64_t, int64_t, Own& out) {}");
  std::ofstream(header) << "using Own = float;";
  EXPECT_EQ(device::Signature{Build(program, 90).signature}.dtype(0), MTIER_FLOAT32);
  std::ofstream(header) << "using Own = short;";
  EXPECT_EQ(device::Signature{Build(program, 90).signature}.dtype(0), MTIER_INT16);
}

TEST_F(Cache, PrunesItsOldestFilesAndNoOthers) {
  fs::create_directories(path_);
  for (int age = 1; const char* name : {"kernel-new", "kernel-old", "notes"}) {
    std::ofstream(path_ / name).flush();
    fs::resize_file(path_ / name, 200 << 20);
    fs::last_write_time(path_ / name, fs::last_write_time(path_) - std::chrono::hours(age++));
  }
  Build(program_, 90);
  EXPECT_EQ(Files().size(), 3U);
  EXPECT_FALSE(fs::exists(path_ / "kernel-old"));
}

}  // namespace
}  // namespace mtier::kernels
