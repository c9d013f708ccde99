#include "daemon/banks/memory_budget.h"

#include "common/sizes.h"
#include "tests/common/support.h"

namespace mtier::daemon {
namespace {

// What the budget always leaves.
constexpr uint64_t kMargin = 48 * kMiB;

// A machine of 16 GiB with 8 available, as made-up /proc and /sys trees.
class Budget : public testing::Test {
 protected:
  Budget() {
    root_.Write("proc/meminfo", "MemTotal: 16777216 kB\nMemFree: 1 kB\nMemAvailable: 8388608 kB\n");
  }

  void InCgroup(std::string_view lines) { root_.Write("proc/self/cgroup", lines); }
  void Set(const std::string& file, std::string_view text) {
    root_.Write("sys/fs/cgroup/" + file, text);
  }
  void Set(const std::string& file, uint64_t bytes) { Set(file, fmt::format("{}\n", bytes)); }

  uint64_t Total(std::optional<uint32_t> node = {}) {
    return MemoryBudget(root_.path()).Smallest(node).total;
  }

  // Whether exactly `free` bytes, less the margin, may be taken, and a refusal blames `bound`.
  testing::AssertionResult Spares(uint64_t free, std::string_view bound,
                                  std::optional<uint32_t> node = {}) {
    MemoryBudget budget(root_.path());
    budget.Require(free - kMargin, node);
    return test::Fails([&] { budget.Require(free - kMargin + 1, node); }, Code::kOutOfMemory,
                       {FormatSize(free - kMargin), bound});
  }

  test::TempDirectory root_;
};

TEST_F(Budget, WithNoLimitTheMachineIsTheBound) {
  InCgroup("4:memory:/job\n0::/job\n");
  Set("job/memory.max", "max\n");
  Set("memory/job/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(Total(), 16 * kGiB);
  EXPECT_TRUE(Spares(8 * kGiB, "16.0 GiB of this machine"));
}

TEST_F(Budget, PageCacheInACgroupIsFreeAndSharedMemoryIsNot) {
  InCgroup("0::/job\n");
  Set("job/memory.max", 4 * kGiB);
  Set("job/memory.current", 4 * kGiB);
  Set("job/memory.stat", fmt::format("file {}\nshmem {}\ninactive_file {}\nactive_file {}\n",
                                     4 * kGiB, kGiB, 2 * kGiB, kGiB));
  EXPECT_EQ(Total(), 4 * kGiB);
  EXPECT_TRUE(Spares(3 * kGiB, "4.0 GiB of the daemon's cgroup limit"));
}

TEST_F(Budget, ProgramsAreLeftRoomToGrowByHalfUpToAGibibyte) {
  root_.Write("proc/meminfo",
              "MemTotal: 16777216 kB\nMemAvailable: 8388608 kB\nAnonPages: 6291456 kB\n");
  EXPECT_TRUE(Spares(7 * kGiB, "this machine"));

  InCgroup("0::/job\n");
  Set("job/memory.max", 4 * kGiB);
  Set("job/memory.current", kGiB);
  Set("job/memory.stat", fmt::format("anon {}\ninactive_anon 1\n", kGiB));
  EXPECT_TRUE(Spares(2560 * kMiB, "cgroup"));

  InCgroup("4:memory:/job\n");
  Set("memory/job/memory.limit_in_bytes", 2 * kGiB);
  Set("memory/job/memory.usage_in_bytes", kGiB);
  Set("memory/job/memory.stat", fmt::format("rss 1\ntotal_rss {}\ntotal_rss_huge 1\n", kGiB));
  EXPECT_TRUE(Spares(512 * kMiB, "cgroup"));
}

TEST_F(Budget, AParentFilledBySiblingsBinds) {
  InCgroup("0::/slice/job\n");
  Set("slice/job/memory.max", 2 * kGiB);
  Set("slice/memory.max", 6 * kGiB);
  Set("slice/memory.current", 5 * kGiB);
  EXPECT_EQ(Total(), 2 * kGiB);
  EXPECT_TRUE(Spares(kGiB, "6.0 GiB"));
}

TEST_F(Budget, TheThrottlingLimitBinds) {
  InCgroup("0::/job\n");
  Set("job/memory.max", "max\n");
  Set("job/memory.high", kGiB);
  EXPECT_TRUE(Spares(kGiB, "cgroup"));
}

TEST_F(Budget, AVersion1ContainerSeesItsLimitAtTheMount) {
  InCgroup("5:cpu:/other\n4:memory:/docker/abc\n0::/\n");
  Set("memory/memory.limit_in_bytes", 2 * kGiB);
  Set("memory/memory.usage_in_bytes", 2 * kGiB);
  Set("memory/memory.stat", fmt::format("inactive_file 1\ntotal_inactive_file {}\n", kGiB));
  EXPECT_TRUE(Spares(kGiB, "2.0 GiB of the daemon's cgroup limit"));
}

TEST_F(Budget, ACgroupOverItsLimitSparesNothing) {
  InCgroup("0::/\n");
  Set("memory.max", kGiB);
  Set("memory.current", 2 * kGiB);
  EXPECT_TRUE(test::Fails([&] { MemoryBudget(root_.path()).Require(1, {}); }, Code::kOutOfMemory,
                          {"only 0 B"}));
}

TEST_F(Budget, ANodeBindsOnlyTheBanksOnIt) {
  root_.Write("sys/devices/system/node/node1/meminfo",
              "Node 1 MemTotal: 4194304 kB\nNode 1 MemFree: 1048576 kB\n"
              "Node 1 Active(file): 262144 kB\nNode 1 Inactive(file): 786432 kB\n");
  EXPECT_EQ(Total(1), 4 * kGiB);
  EXPECT_TRUE(Spares(2 * kGiB, "NUMA node 1", 1));
  EXPECT_TRUE(Spares(8 * kGiB, "this machine"));
}

TEST_F(Budget, TwoLeasesCannotClaimTheSameRoom) {
  MemoryBudget budget(root_.path());
  const auto take_the_rest = [&] { budget.Require(8 * kGiB - kMargin, {}); };
  budget.Fault(kMiB, {}, [&](uint64_t, uint64_t) {
    EXPECT_TRUE(test::Fails(take_the_rest, Code::kOutOfMemory, {"this machine"}));
  });
  EXPECT_THROW(budget.Fault(kMiB, {}, [](uint64_t, uint64_t) { throw std::bad_alloc(); }),
               std::bad_alloc);
  EXPECT_NO_THROW(take_the_rest());
}

// Each faults its next part just before the one that came before it does.
TEST_F(Budget, SixteenDaemonsUnderOneLimitNeverPassIt) {
  constexpr uint64_t kLimit = kGiB;
  InCgroup("0::/job\n");
  Set("job/memory.max", kLimit);
  uint64_t used = 0;
  const std::function<void(int)> fault = [&](int daemons) {
    try {
      MemoryBudget(root_.path()).Fault(32 * kMiB, {}, [&](uint64_t offset, uint64_t length) {
        if (daemons > 1 && offset == 0) fault(daemons - 1);
        Set("job/memory.current", used += length);
      });
    } catch (const Failure& failure) {
      EXPECT_EQ(failure.code(), Code::kOutOfMemory);
    }
  };
  for (int round = 0; round < 4; ++round) fault(16);
  EXPECT_GT(used, kLimit * 3 / 4);
  EXPECT_LE(used, kLimit);
}

TEST_F(Budget, NoProcIsAnErrorAndNotAnEndlessMachine) {
  std::filesystem::remove(root_.path() / "proc/meminfo");
  EXPECT_TRUE(test::Fails([&] { Total(); }, Code::kUnsupported, {"Mount /proc"}));
}

}  // namespace
}  // namespace mtier::daemon
