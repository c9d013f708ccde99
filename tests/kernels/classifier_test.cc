// The classifier, on modelled timings.
#include "client/kernels/classifier.h"

#include <gtest/gtest.h>

#include <bit>
#include <random>

namespace mtier::kernels {
namespace {

struct Model {
  bool SideOfSm(uint32_t sm) const { return sm * 37 % sms >= on_side_zero; }
  static bool SideOfPage(uint64_t page) { return std::popcount(page * 0x9E3779B9) % 2 != 0; }

  void operator()(std::span<device::ProbeSample> samples) {
    for (device::ProbeSample& sample : samples) {
      sample.sm = next_sm++ % sms_that_run;
      const bool flipped = std::popcount(sample.offset % device::kGpuPageBytes & mask) % 2 != 0;
      const bool side = SideOfPage(sample.offset / device::kGpuPageBytes) != flipped;
      // Some SMs are further from every slice.
      double cycles = (side == SideOfSm(sample.sm) ? near : far) + sample.sm % 7 * 3;
      cycles += std::normal_distribution<double>(0, noise)(random);
      if (std::bernoulli_distribution(held_up)(random))
        cycles *= static_cast<double>(2 + random() % 50);
      sample.cycles = static_cast<uint32_t>(std::max(cycles, 1.0));
    }
  }

  uint32_t mask = 0x0B3000;
  uint32_t sms = 132;
  uint32_t on_side_zero = 66;
  uint32_t sms_that_run = sms;
  double near = 230;
  double far = 410;
  double noise = 5;
  double held_up = 0;
  std::mt19937 random;
  uint32_t next_sm = 0;
};

Sides Find(Model& model) { return FindSides(static_cast<int>(model.sms), std::ref(model)); }

void ExpectFound(Model model) {
  const Sides sides = Find(model);
  ASSERT_EQ(sides.unclear, "");
  EXPECT_EQ(sides.mask, model.mask);
  ASSERT_EQ(sides.sm_sides.size(), model.sms);
  // It cannot know the model's names for the sides, and calls that of SM 0 side 0.
  for (uint32_t sm = 0; sm < model.sms; ++sm) {
    EXPECT_EQ(sides.sm_sides[sm], model.SideOfSm(sm) != model.SideOfSm(0)) << sm;
  }
  const std::vector<bool> pages = FindPageSides(sides, 700, std::ref(model));
  ASSERT_EQ(pages.size(), 700U);
  int wrong = 0;
  for (size_t page = 0; page < pages.size(); ++page) {
    wrong += pages[page] != (Model::SideOfPage(page) != model.SideOfSm(0)) ? 1 : 0;
  }
  EXPECT_LE(wrong, model.held_up > 0 ? 3 : 0);
}

void ExpectUnclear(Model model, std::string_view why) {
  const Sides sides = Find(model);
  EXPECT_NE(sides.unclear.find(why), std::string::npos) << sides.unclear;
  EXPECT_EQ(sides.mask, 0U);
  EXPECT_EQ(sides.sm_sides, std::vector<uint8_t>(model.sms));
}

TEST(Classifier, FindsTheThreeKnownMasks) {
  for (const uint32_t mask : {0x0B3000, 0x0AB000, 0x1EF000}) ExpectFound({.mask = mask});
}

TEST(Classifier, FindsUnequalSides) {
  for (const uint32_t count : {24, 60, 72, 110}) ExpectFound({.on_side_zero = count});
  ExpectFound({.mask = 0x1EF000, .sms = 149, .on_side_zero = 70, .near = 300, .far = 700});
}

TEST(Classifier, SeesThroughNoiseAndBlocksThatWereHeldUp) {
  for (uint32_t seed = 0; seed < 20; ++seed) {
    ExpectFound({.noise = 22, .held_up = 0.03, .random = std::mt19937(seed)});
  }
}

TEST(Classifier, FindsNoSidesInOneCluster) {
  for (uint32_t seed = 0; seed < 20; ++seed) {
    for (const double noise : {1e-9, 5.0, 60.0}) {
      ExpectUnclear(
          {.far = 230, .noise = noise, .held_up = 0.02 * (seed % 2), .random = std::mt19937(seed)},
          "two clusters");
    }
  }
}

TEST(Classifier, FindsNoSidesInAnEvenSpreadOrUnderTooMuchNoise) {
  std::vector<double> even;
  even.reserve(132);
  for (int i = 0; i < 132; ++i) even.push_back(200 + 2 * i);
  EXPECT_FALSE(FindClusters(even));
  EXPECT_FALSE(FindClusters({}));
  EXPECT_FALSE(FindClusters({200, 400}));
  ExpectUnclear({.noise = 150}, "two clusters");
}

TEST(Classifier, AFewSlowSmsAreNotASide) { ExpectUnclear({.on_side_zero = 4}, "two clusters"); }

TEST(Classifier, SaysIfSomeSmNeverRan) { ExpectUnclear({.sms_that_run = 120}, "every SM"); }

TEST(Classifier, RefusesSidesOfAnotherWidth) {
  ExpectUnclear({.mask = 0x0B2000}, "0xb2000");
  ExpectUnclear({.mask = 0x0B3800}, "two clusters");
  ExpectUnclear({.mask = 0}, "no mask");
}

TEST(Classifier, RefusesSidesThatNoMaskGives) {
  Model model;
  const Sides sides = FindSides(132, [&](std::span<device::ProbeSample> samples) {
    // An offset of several bits lies elsewhere than their parity says.
    for (auto& sample : samples)
      sample.offset ^= (sample.offset >> 2 & sample.offset >> 3) & 0x1000;
    model(samples);
  });
  EXPECT_NE(sides.unclear.find("no mask"), std::string::npos) << sides.unclear;
}

TEST(Classifier, MemoryOnAnotherGpuHasNoPageSides) {
  Model model;
  const Sides sides = Find(model);
  model.near = model.far = 1500;
  EXPECT_TRUE(FindPageSides(sides, 8, std::ref(model)).empty());
}

}  // namespace
}  // namespace mtier::kernels
