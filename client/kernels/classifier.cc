#include "client/kernels/classifier.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>

namespace mtier::kernels {
namespace {

using device::kGpuPageBytes;
using device::kHalfBytes;
using device::ProbeSample;

// Another kernel may be holding SMs, or adding noise, for a while.
constexpr int kAttempts = 3;
constexpr int kMostRounds = 12;
constexpr size_t kLeastTimings = 8;
constexpr int kVotes = 5;
constexpr int kChecks = 64;
constexpr uint64_t kLeastProbedOffset = 16;

// Either side has at least this part of the SMs.
constexpr size_t kSmallestSide = 8;
// One bell, or an even spread, cut in two has halves that are 3 or 4 median deviations apart.
constexpr double kLeastSeparation = 8;
constexpr double kLeastSlowdown = 1.1;
// As a part of the distance between the clusters.
constexpr double kReach = 0.45;
// So many of all timings, or of all pages, may be like neither.
constexpr double kMostStrays = 0.1;

double Median(std::span<const double> sorted) { return sorted[sorted.size() / 2]; }

double MedianOf(std::vector<double> values) {
  std::ranges::sort(values);
  return Median(values);
}

std::vector<double> Deviations(std::span<const double> sorted) {
  std::vector<double> deviations;
  for (const double value : sorted) deviations.push_back(std::abs(value - Median(sorted)));
  return deviations;
}

// Empty if some SM never ran a block.
std::vector<double> TimeEachSm(int sm_count, const Timer& timer) {
  std::vector<std::vector<double>> timings(sm_count);
  const auto lacking = [](const auto& own) { return own.size() < kLeastTimings; };
  uint64_t word = 0;
  for (int round = 0; round < kMostRounds && std::ranges::any_of(timings, lacking); ++round) {
    std::vector<ProbeSample> samples(2 * timings.size());
    // A stride that visits every word of the half, and so each of its lines in turn.
    for (ProbeSample& sample : samples) sample.offset = word++ * 132 % kHalfBytes;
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
std::vector<std::optional<bool>> Locate(const Sides& sides, std::span<const uint64_t> offsets,
                                        const Timer& timer) {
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

// Finds it a bit at a time, and then holds it to other offsets. 0 if it fails there.
uint32_t FindMask(const Sides& sides, const Timer& timer) {
  std::vector<uint64_t> offsets = {0};
  for (uint64_t bit = kLeastProbedOffset; bit < kGpuPageBytes; bit *= 2) offsets.push_back(bit);
  const size_t checks = offsets.size();
  std::minstd_rand random;
  for (int i = 0; i < kChecks; ++i)
    offsets.push_back(random() * kLeastProbedOffset % kGpuPageBytes);
  const std::vector<std::optional<bool>> found = Locate(sides, offsets, timer);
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
  return misses <= kChecks * kMostStrays ? mask : 0;
}

Sides Attempt(int sm_count, const Timer& timer) {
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
  if (sides.mask % (2 * kHalfBytes) != kHalfBytes) {
    return unclear(fmt::format("the sides are not 4 KiB wide: their mask is {:#x}", sides.mask));
  }
  return sides;
}

}  // namespace

std::optional<bool> Clusters::IsFar(double cycles) const {
  const double reach = kReach * (far - near);
  if (cycles > 0 && std::abs(cycles - near) <= reach) return false;
  if (std::abs(cycles - far) <= reach) return true;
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
    const auto near = std::span(cycles).first(cut);
    const auto far = std::span(cycles).subspan(cut);
    std::vector<double> deviations = Deviations(near);
    std::ranges::copy(Deviations(far), std::back_inserter(deviations));
    double cost = 0;
    for (const double deviation : deviations) cost += std::min(deviation, Median(cycles));
    if (cost >= least_cost) continue;
    least_cost = cost;
    best = {Median(near), Median(far)};
    spread = MedianOf(deviations);
  }
  const auto strays = std::ranges::count_if(cycles, [&](double own) { return !best.IsFar(own); });
  if (best.far <= kLeastSlowdown * best.near || best.far - best.near < kLeastSeparation * spread ||
      static_cast<double>(strays) > kMostStrays * static_cast<double>(cycles.size())) {
    return std::nullopt;
  }
  return best;
}

Sides FindSides(int sm_count, const Timer& timer) {
  Sides sides = Attempt(sm_count, timer);
  for (int attempt = 1; attempt < kAttempts && !sides.clear(); ++attempt) {
    sides = Attempt(sm_count, timer);
  }
  return sides;
}

std::vector<bool> FindPageSides(const Sides& sides, uint64_t pages, const Timer& timer) {
  std::vector<uint64_t> offsets(pages);
  for (uint64_t page = 0; page < pages; ++page) offsets[page] = page * kGpuPageBytes;
  std::vector<bool> page_sides;
  double strays = 0;
  for (const std::optional<bool> side : Locate(sides, offsets, timer)) {
    page_sides.push_back(side.value_or(false));
    strays += side ? 0 : 1;
  }
  return strays <= kMostStrays * static_cast<double>(pages) ? page_sides : std::vector<bool>();
}

}  // namespace mtier::kernels
