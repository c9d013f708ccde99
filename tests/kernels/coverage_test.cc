// Each element is written exactly once, and nothing else is, whatever the launch.
#include <algorithm>
#include <numeric>
#include <random>

#include "client/kernels/l2.h"
#include "tests/kernels/support.h"

namespace mtier::kernels::test {
namespace {

constexpr uint64_t kBytes = 6 * kMiB;
constexpr uint64_t kMargin = 5000;

// They add to what is there, so an element that is done twice shows it.
constexpr char kByElement[] = R"(
void element(int64_t index, int64_t, int32_t& out, int32_t before, uint8_t step) {
  out = before + step + 256 * int32_t(index);
})";
constexpr char kByVector[] = R"(
void vector(int64_t index, int count, Sideband, int32_t* out, const int32_t* before,
            const uint8_t* step) {
  for (int i = 0; i < 16; ++i) {
    out[i] = index % 16 == 0 ? before[i] + step[i] + 256 * int32_t(index + i) : -1;
  }
})";

class Coverage : public OnDevice {
 protected:
  void TearDown() override {
    fake_cuda_place_blocks(kFakeCudaInTurn);
    OnDevice::TearDown();
  }

  uint64_t Below(uint64_t limit) { return random_() % limit; }

  // Small, next to a boundary, or large.
  uint64_t AnyCount() {
    const uint64_t counts[] = {1 + Below(70), 1024 * (1 + Below(8)) + Below(3) - 1,
                               1 + Below(150'000)};
    return counts[Below(3)];
  }

  // Aligned or not, and often across a page.
  uint64_t AnyStart() {
    const uint64_t start = Below(2) == 0 ? kMargin + Below(9000) : 2 * kMiB / 4 - Below(60'000);
    return Below(2) == 0 ? RoundUp(start, 16) : start;
  }

  mtier_launch AnyShape() {
    fake_cuda_place_blocks(static_cast<FakeCudaPlacement>(Below(4)));
    return {.parallel_chunks = static_cast<uint32_t>(Below(5)),
            .forced_sm_per_side = static_cast<uint32_t>(Below(2) * Below(5))};
  }

  // Gives `run` the sums to add to in place and the steps, and checks what it has done.
  template <typename Run>
  void ExpectOnce(const Memory& sums, const Memory& steps, const Run& run) {
    const uint64_t count = AnyCount();
    const uint64_t first = AnyStart();
    const uint64_t first_step = Below(2) == 0 ? first : AnyStart();
    const auto around = sums.Items<int32_t>(first - kMargin, count + 2 * kMargin);
    std::ranges::fill(around, 7);
    std::vector<int32_t> expected(around.begin(), around.end());
    for (uint64_t i = 0; uint8_t & step : steps.Items<uint8_t>(first_step, count)) {
      step = 1 + i % 251;
      expected[kMargin + i] += static_cast<int32_t>(step + 256 * i);
      ++i;
    }
    run(sums.Operand<int32_t>(MTIER_INT32, first, count),
        steps.Operand<uint8_t>(MTIER_UINT8, first_step, count));
    fake_cuda_drain();
    ASSERT_TRUE(std::ranges::equal(around, expected)) << count << " elements from " << first;
  }

  std::mt19937_64 random_{1};
};

TEST_F(Coverage, AnyLengthAlignmentShapeAndPlacement) {
  const Memory sums(kBytes);
  const Memory steps(kBytes);
  for (const bool probed : {false, true}) {
    fake_cuda_place_blocks(kFakeCudaInTurn);
    if (probed) L2Cache::Of(0).ProbePages(sums.address(), kBytes);
    for (int round = 0; round < 200 && !HasFailure(); ++round) {
      const uint64_t kernel = Create(round % 2 == 0 ? kByElement : kByVector);
      ExpectOnce(sums, steps, [&](const mtier_operand& sum, const mtier_operand& step) {
        Queue(kernel, {sum}, {sum, step}, AnyShape());
      });
    }
  }
  L2Cache::Of(0).ForgetPages(sums.address());
}

TEST_F(Coverage, AnyMaskAndAnySidesOfSmsAndPages) {
  const Memory sums(kBytes);
  const Memory steps(kBytes);
  const Memory queues(sizeof(device::WorkQueues));
  std::ranges::fill(queues.Items<uint32_t>(0, 3), 0);
  for (int round = 0; round < 300 && !HasFailure(); ++round) {
    Kernel& kernel = Kernel::Find(Create(round % 2 == 0 ? kByElement : kByVector));
    ExpectOnce(sums, steps, [&](const mtier_operand& sum, const mtier_operand& step) {
      device::ElementwiseArguments arguments = {
          .operands = {sum.pointer, sum.pointer, step.pointer},
          .count = static_cast<int64_t>(sum.length),
          .lead_in = static_cast<int64_t>(RoundDown(Below(2048), round % 2 == 0 ? 1 : 16)),
          .queues = reinterpret_cast<device::WorkQueues*>(queues.address()),
          .mask = static_cast<uint32_t>(Below(2 * kMiB)),
          .first_pair_offset = static_cast<uint32_t>(Below(256) * 8 * kKiB)};
      const uint64_t on_side_one = Below(11);  // tenths, from none to all
      for (int sm = 0; sm < device::kMaxSms; ++sm)
        arguments.sm_sides.Set(sm, Below(10) < on_side_one);
      for (int page = 0; page < 4; ++page) arguments.page_sides.Set(page, Below(2) == 1);
      AnyShape();
      const LaunchShape shape = {static_cast<unsigned>(1 + Below(9)), 32U << Below(6)};
      kernel.Launch(0, shape, nullptr, &arguments);
    });
    EXPECT_EQ(std::ranges::count(queues.Items<uint32_t>(0, 3), 0), 3);
  }
}

TEST_F(Coverage, TheCopyTakesAnyBytesToAnyAddress) {
  const Memory from(kBytes);
  const Memory to(kBytes);
  L2Cache::Of(0).ProbePages(from.address(), kBytes);
  const auto source = from.Items<uint8_t>(0, kBytes);
  std::ranges::generate(source, std::ref(random_));
  for (int round = 0; round < 100 && !HasFailure(); ++round) {
    const uint64_t unit = uint64_t{1} << Below(5);
    const uint64_t count = RoundUp(4 * AnyCount(), unit);
    const uint64_t first = RoundUp(4 * AnyStart() + Below(4), unit);
    const uint64_t target = RoundUp(AnyStart(), unit);
    const auto around = to.Items<uint8_t>(target - kMargin, count + 2 * kMargin);
    std::ranges::fill(around, 7);
    std::vector<uint8_t> expected(around.begin(), around.end());
    std::ranges::copy(source.subspan(first, count), expected.begin() + kMargin);
    Queue(MTIER_COPY_KERNEL, {to.Operand<uint8_t>(MTIER_UINT8, target, count + Below(9))},
          {from.Operand<uint8_t>(MTIER_UINT8, first, count)}, AnyShape());
    fake_cuda_drain();
    EXPECT_TRUE(std::ranges::equal(around, expected)) << count << " bytes from " << first;
  }
  L2Cache::Of(0).ForgetPages(from.address());
}

TEST_F(Coverage, AnIndexHookMayPointAnywhereAndOutsideIsZero) {
  const uint64_t kernel = Create(R"(
int64_t input_index(int input, int64_t index, Sideband sideband) {
  return input == 0 ? index + sideband.value : index / 5 * 5 + 4 - index % 5;
}
void element(int64_t, int64_t, int32_t& out, int32_t shifted, int32_t turned) {
  out = shifted * 3 + turned;
})");
  const Memory in(kBytes);
  const Memory out(kBytes);
  const auto all = in.Items<int32_t>(0, kBytes / 4);
  std::iota(all.begin(), all.end(), 1);
  for (int round = 0; round < 60 && !HasFailure(); ++round) {
    const uint64_t count = AnyCount();
    const uint64_t length = Below(2) == 0 ? count : AnyCount();
    const uint64_t first = AnyStart();
    const uint64_t target = AnyStart();
    mtier_launch launch = AnyShape();
    launch.sideband_value = static_cast<int64_t>(Below(41)) - 20;
    const auto item = [&](uint64_t index) { return index < length ? all[first + index] : 0; };
    const auto around = out.Items<int32_t>(target - kMargin, count + 2 * kMargin);
    std::ranges::fill(around, 7);
    std::vector<int32_t> expected(around.begin(), around.end());
    for (uint64_t i = 0; i < count; ++i) {
      expected[kMargin + i] = item(i + launch.sideband_value) * 3 + item(i / 5 * 5 + 4 - i % 5);
    }
    const mtier_operand input = in.Operand<int32_t>(MTIER_INT32, first, length);
    Queue(kernel, {out.Operand<int32_t>(MTIER_INT32, target, count)}, {input, input}, launch);
    fake_cuda_drain();
    EXPECT_TRUE(std::ranges::equal(around, expected)) << count << " elements of " << length;
  }
}

}  // namespace
}  // namespace mtier::kernels::test
