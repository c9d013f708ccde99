// The probe and the side-aware kernel together, on the fake's model of an L2 cache.
#include <algorithm>

#include "client/kernels/l2.h"
#include "tests/kernels/support.h"

namespace mtier::kernels::test {
namespace {

using fake_cuda::test::InFreshProcess;
using fake_cuda::test::MakeStream;
using fake_cuda::test::UseDevice;

constexpr uint64_t kBufferBytes = 8 * kMiB;
// Not from a page's start, and across several.
constexpr uint64_t kFirst = 300'001;
constexpr uint64_t kCount = 1'500'000;

void QueueWhoWrites(const Memory& memory, const Memory& other, const mtier_launch& launch = {}) {
  Queue(Create("void element(int64_t, int64_t, uint32_t& sm, uint8_t) {"
               "  sm = mtier::device::SmId(); }"),
        {memory.Operand<uint32_t>(MTIER_UINT32, kFirst, kCount)},
        {other.Operand<uint8_t>(MTIER_UINT8, 0, kCount)}, launch);
}

// The part of the memory that SMs on its own side write.
double NearPart(const Memory& memory, const Memory& other, const mtier_launch& launch = {}) {
  double near = 0;
  double all = 0;
  // The fake runs a few warps at once, and in any one launch most may be on one side.
  for (int launches = 0; launches < 5; ++launches) {
    QueueWhoWrites(memory, other, launch);
    fake_cuda_drain();
    const auto writers = memory.Items<uint32_t>(0, kFirst + kCount);
    for (uint64_t i = kFirst; i < writers.size(); i += 97, ++all) {
      near += fake_cuda_is_near(memory.address() + 4 * i, writers[i]) ? 1 : 0;
    }
  }
  return near / all;
}

TEST(L2Sides, EachKnownMaskIsFoundAndFollowed) {
  for (const uint32_t mask : {0x0B3000, 0x0AB000, 0x1EF000}) {
    InFreshProcess({{"FAKE_CUDA_L2_MASK", std::to_string(mask)}}, [mask] {
      UseDevice(0);
      const Memory memory(kBufferBytes);
      const Memory other(kBufferBytes);
      EXPECT_NEAR(NearPart(memory, other), 0.5, 0.1);
      L2Cache::Of(0).ProbePages(memory.address(), kBufferBytes);
      EXPECT_EQ(L2Cache::Of(0).sides().mask, mask);
      EXPECT_GT(NearPart(memory, other), 0.75);
      EXPECT_LT(NearPart(memory, other, {.flags = MTIER_WRONG_SIDE}), 0.25);
      L2Cache::Of(0).ForgetPages(memory.address());
      EXPECT_NEAR(NearPart(memory, other), 0.5, 0.1);
    });
  }
}

TEST(L2Sides, WhereTheyAreUnclearThePlainKernelRuns) {
  const std::map<std::string, std::map<std::string, std::string>> machines = {
      {"two clusters", {{"FAKE_CUDA_L2_MASK", "0"}}},
      {"4 KiB wide", {{"FAKE_CUDA_L2_MASK", std::to_string(0x0B2000)}}},
      {"MTIER_PLAIN_KERNELS", {{"MTIER_PLAIN_KERNELS", "1"}}},
  };
  for (const auto& machine : machines) {
    InFreshProcess(machine.second, [&] {
      UseDevice(0);
      const Memory memory(kBufferBytes);
      const Memory other(kBufferBytes);
      L2Cache::Of(0).ProbePages(memory.address(), kBufferBytes);
      EXPECT_NE(L2Cache::Of(0).sides().unclear.find(machine.first), std::string::npos);
      EXPECT_GT(NearPart(memory, other), 0.4);
      EXPECT_EQ(fake_cuda_calls("cuStreamGetId"), 0U);
    });
  }
}

class Probed : public OnDevice {
 protected:
  void SetUp() override {
    OnDevice::SetUp();
    memory_.emplace(kBufferBytes);
    L2Cache::Of(0).ProbePages(memory_->address(), kBufferBytes);
  }
  void TearDown() override {
    L2Cache::Of(0).ForgetPages(memory_->address());
    OnDevice::TearDown();
  }

  bool IsSideAware(CUstream stream, device::ElementwiseArguments& arguments) {
    L2Cache::Of(0).MakeSideAware(arguments, memory_->address(), kBufferBytes, stream, false);
    return arguments.queues != nullptr;
  }

  std::optional<Memory> memory_;
};

TEST_F(Probed, ProbingChangesNoByte) {
  const auto bytes = memory_->Items<uint8_t>(0, kBufferBytes);
  EXPECT_EQ(std::ranges::count(bytes, kFakeCudaPoison), kBufferBytes);
}

TEST_F(Probed, AnOperandOnAnotherGpuMakesItPlain) {
  UseDevice(1);
  const Memory elsewhere(kBufferBytes);
  UseDevice(0);
  EXPECT_NEAR(NearPart(*memory_, elsewhere), 0.5, 0.1);
}

TEST_F(Probed, EachStreamHasWorkQueuesOfItsOwnAndAGraphHasNone) {
  CUstream stream = MakeStream();
  device::ElementwiseArguments ours{};
  device::ElementwiseArguments theirs{};
  device::ElementwiseArguments captured{};
  EXPECT_TRUE(IsSideAware(stream, ours));
  EXPECT_TRUE(IsSideAware(nullptr, theirs));
  EXPECT_NE(ours.queues, theirs.queues);
  CUgraph graph = nullptr;
  EXPECT_OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  EXPECT_FALSE(IsSideAware(stream, captured));
  Queue(Create("void element(int64_t, int64_t, int32_t& first_loaded_in_a_capture) {}"),
        {memory_->Operand<int32_t>(MTIER_INT32, 0, kCount)}, {}, {.stream = {stream, 0}});
  EXPECT_OK(cuStreamEndCapture(stream, &graph));
}

TEST_F(Probed, TheCallerCanShapeALaunch) {
  const Memory other(kBufferBytes);
  QueueWhoWrites(*memory_, other, {.parallel_chunks = 3, .forced_sm_per_side = 5});
  EXPECT_EQ(fake_cuda_last_launch().blocks, 10U);
  EXPECT_EQ(fake_cuda_last_launch().threads, 768U);
}

}  // namespace
}  // namespace mtier::kernels::test
