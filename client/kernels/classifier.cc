#include "client/kernels/classifier.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>

namespace mtier::kernels {
namespace {

using device::kGpuPageBytes;
using device::kStripeBytes;
using device::ProbeSample;

// Another kernel may be holding SMs, or adding noise, for a while.
constexpr int kAttempts = 3;
constexpr int kMaxRounds = 12;
constexpr size_t kMinTimings = 8;
constexpr int kVotes = 5;
constexpr int kChecks = 64;
constexpr uint64_t kMinProbedOffset = 16;

// Each side has at least one in this many of the SMs.
constexpr size_t kSmallestSide = 8;
// In median deviations. Cutting a single cluster in two gives halves that are 3 or 4 apart.
constexpr double kMinSeparation = 8;
constexpr double kMinSlowdown = 1.1;
// As a part of the distance between the clusters.
constexpr double kClusterRadius = 0.45;
// This fraction of the timings, or of the pages, may fit neither cluster.
constexpr double kMaxOutliers = 0.1;

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// Each SM's usual time for one stripe. Empty if some SM never ran a block.
std::vector<double> TimeEachSm(int sm_count, const ProbeTimer& timer) {
  std::vector<std::vector<double>> timings(sm_count);
  const auto lacking = [](const auto& own) { return own.size() < kMinTimings; };
  uint64_t word = 0;
  for (int round = 0; round < kMaxRounds && std::ranges::any_of(timings, lacking); ++round) {
    std::vector<ProbeSample> samples(2 * timings.size());
    // A stride that visits every word of the stripe, and so each of its lines in turn.
    for (ProbeSample& sample : samples) sample.offset = word++ * 132 % kStripeBytes;
    timer(samples);
    for (const ProbeSample& sample : samples) {
      if (sample.sm < timings.size() && sample.cycles > 0)
        timings[sample.sm].push_back(sample.cycles);
    }
  }
  if (std::ranges::any_of(timings, &std::vector<double>::empty)) return {};
  std::vector<double> usual;
  for (std::vector<double>& own : timings) {
    std::ranges::sort(own);
    usual.push_back(own[own.size() / 3]);  // below the median, since being held up only adds
  }
  return usual;
}

// The side of each offset, by a vote.
std::vector<std::optional<bool>> SidesOfOffsets(const Sides& sides,
                                                std::span<const uint64_t> offsets,
                                                const ProbeTimer& timer) {
  std::vector<ProbeSample> samples;
  for (int vote = 0; vote < kVotes; ++vote) {
    for (const uint64_t offset : offsets) samples.push_back({offset});
  }
  timer(samples);
  std::vector<int> balances(offsets.size());
  for (size_t i = 0; i < samples.size(); ++i) {
    const std::optional<bool> far = sides.clusters.IsFar(samples[i].cycles);
    if (!far || samples[i].sm >= sides.sm_sides.size()) continue;
    balances[i % offsets.size()] += *far != (sides.sm_sides[samples[i].sm] != 0) ? 1 : -1;
  }
  std::vector<std::optional<bool>> found(offsets.size());
  for (size_t i = 0; i < found.size(); ++i) {
    if (std::abs(balances[i]) >= 2) found[i] = balances[i] > 0;
  }
  return found;
}

// Finds the mask a bit at a time, and then checks it on random offsets. Returns 0 if that fails.
uint32_t FindMask(const Sides& sides, const ProbeTimer& timer) {
  std::vector<uint64_t> offsets = {0};
  for (uint64_t bit = kMinProbedOffset; bit < kGpuPageBytes; bit *= 2) offsets.push_back(bit);
  const size_t checks = offsets.size();
  std::minstd_rand random;
  for (int i = 0; i < kChecks; ++i) offsets.push_back(random() * kMinProbedOffset % kGpuPageBytes);
  const std::vector<std::optional<bool>> found = SidesOfOffsets(sides, offsets, timer);
  uint32_t mask = 0;
  for (size_t i = 0; i < checks; ++i) {
    if (!found[i]) return 0;
    if (found[i] != found[0]) mask |= offsets[i];
  }
  int misses = 0;
  for (size_t i = checks; i < offsets.size(); ++i) {
    const bool flips = std::popcount(offsets[i] & mask) % 2 == 1;
    if (found[i] != (*found[0] != flips)) ++misses;
  }
  return misses <= kChecks * kMaxOutliers ? mask : 0;
}

Sides TryFindSides(int sm_count, const ProbeTimer& timer) {
  const auto unclear = [sm_count](std::string why) {
    return Sides{std::move(why), std::vector<uint8_t>(sm_count)};
  };
  const std::vector<double> cycles = TimeEachSm(sm_count, timer);
  if (cycles.empty()) return unclear("the probe did not get to run on every SM");
  const std::optional<Clusters> clusters = FindClusters(cycles);
  if (!clusters) return unclear("the probe's timings do not fall into two clusters");
  Sides sides = {.clusters = *clusters};
  const double middle = (clusters->near + clusters->far) / 2;
  for (const double own : cycles) sides.sm_sides.push_back((own > middle) != (cycles[0] > middle));
  sides.mask = FindMask(sides, timer);
  if (sides.mask == 0) return unclear("no mask of an address's bits gives its side");
  if (sides.mask % (2 * kStripeBytes) != kStripeBytes) {
    return unclear(fmt::format("the sides are not 4 KiB wide: their mask is {:#x}", sides.mask));
  }
  return sides;
}

}  // namespace

std::optional<bool> Clusters::IsFar(double cycles) const {
  const double radius = kClusterRadius * (far - near);
  if (cycles > 0 && std::abs(cycles - near) <= radius) return false;
  if (std::abs(cycles - far) <= radius) return true;
  return std::nullopt;
}

// Medians throughout, since an SM that was held up reports many times the usual.
std::optional<Clusters> FindClusters(std::vector<double> cycles) {
  std::ranges::sort(cycles);
  const size_t smallest = std::max<size_t>(cycles.size() / kSmallestSide, 2);
  Clusters best;
  double least_cost = INFINITY;
  double spread = 0;
  for (size_t cut = smallest; cut + smallest <= cycles.size(); ++cut) {
    const Clusters medians = {cycles[cut / 2], cycles[(cut + cycles.size()) / 2]};
    std::vector<double> deviations;
    double cost = 0;
    for (size_t i = 0; i < cycles.size(); ++i) {
      deviations.push_back(std::abs(cycles[i] - (i < cut ? medians.near : medians.far)));
      cost += std::min(deviations.back(), cycles[cycles.size() / 2]);
    }
    if (cost >= least_cost) continue;
    least_cost = cost;
    best = medians;
    spread = Median(deviations);
  }
  const auto outliers = std::ranges::count_if(cycles, [&](double own) { return !best.IsFar(own); });
  if (best.far <= kMinSlowdown * best.near || best.far - best.near < kMinSeparation * spread ||
      static_cast<double>(outliers) > kMaxOutliers * static_cast<double>(cycles.size())) {
    return std::nullopt;
  }
  return best;
}

Sides FindSides(int sm_count, const ProbeTimer& timer) {
  for (int attempt = 1;; ++attempt) {
    Sides sides = TryFindSides(sm_count, timer);
    if (sides.clear() || attempt == kAttempts) return sides;
  }
}

std::vector<bool> FindPageSides(const Sides& sides, uint64_t pages, const ProbeTimer& timer) {
  std::vector<uint64_t> offsets(pages);
  for (uint64_t page = 0; page < pages; ++page) offsets[page] = page * kGpuPageBytes;
  std::vector<bool> page_sides;
  double outliers = 0;
  for (const std::optional<bool> side : SidesOfOffsets(sides, offsets, timer)) {
    page_sides.push_back(side.value_or(false));
    outliers += side ? 0 : 1;
  }
  return outliers <= kMaxOutliers * static_cast<double>(pages) ? page_sides : std::vector<bool>();
}

}  // namespace mtier::kernels
