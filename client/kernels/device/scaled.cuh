// Block-scaled FP8. Each group of 16 elements shares a power of two, chosen so that its largest
// finite element is just in range. The elements are E4M3, but with 448 given up to mean infinity,
// since masks and log-probabilities hold those.
//
// A record is 16 bytes of scales and then 15 groups. At 256 bytes it divides a page and a block's
// alignment, so wherever an engine cuts a transfer, each part has its own scales.
#pragma once

#include "client/kernels/device/numbers.cuh"

namespace mtier::device::scaled {

constexpr int kGroup = 16;
constexpr int kHeaderBytes = 16;
constexpr int kRecordBytes = 256;
constexpr int kInRecord = kRecordBytes - kHeaderBytes;
constexpr int kGroupsInRecord = kInRecord / kGroup;

/// That of a group of zeros, and what fills a header where there is no group.
constexpr uint32_t kLeastScale = 1;
constexpr uint32_t kInfinityCode = 0x7E;
constexpr uint32_t kNanCode = 0x7F;

/// The bits, as a float's, of the largest finite T.
template <typename T>
constexpr uint32_t kLargest = 0x7F7FFFFF;
template <>
inline constexpr uint32_t kLargest<bfloat16> = 0x7F7F0000;
template <>
inline constexpr uint32_t kLargest<float16> = 0x477FE000;

/// Returns the scale, as a float's exponent field.
/// Each step is a loop of its own, so that a CPU does it with its widest vectors.
template <typename T>
MTIER_DEVICE uint8_t Encode(const T (&values)[kGroup], uint8_t (&codes)[kGroup]) {
  uint32_t bits[kGroup];
  MTIER_UNROLL
  for (int i = 0; i < kGroup; ++i) bits[i] = BitCast<uint32_t>(static_cast<float>(values[i]));
  uint32_t largest = 0;
  MTIER_UNROLL
  for (const uint32_t own : bits) {
    largest = Most(largest, Choose((own & ~kSign) < kInfinity, own & ~kSign, 0));
  }
  // The least scale that brings it down to 416, which is 1.625 times 2^8.
  constexpr uint32_t kCarry = 0x7FFFFF - 0x500000;
  const uint32_t scale = Most((largest + kCarry) >> 23, kLeastScale + 8) - 8;
  const auto inverse = BitCast<float>((254 - scale) << 23);
  MTIER_UNROLL
  for (uint32_t& own : bits) {
    const uint32_t magnitude = own & ~kSign;
    const uint32_t finite =
        Grid<4, 3>::Round(BitCast<uint32_t>(BitCast<float>(magnitude) * inverse));
    const uint32_t special = Choose(magnitude == kInfinity, kInfinityCode, kNanCode);
    own = (own & kSign) >> 24 | Choose(magnitude < kInfinity, finite, special);
  }
  MTIER_UNROLL
  for (int i = 0; i < kGroup; ++i) codes[i] = static_cast<uint8_t>(bits[i]);
  return static_cast<uint8_t>(scale);
}

template <typename T>
MTIER_DEVICE void Decode(uint8_t scale, const uint8_t (&codes)[kGroup], T (&values)[kGroup]) {
  const auto factor = BitCast<float>(uint32_t{scale} << 23);
  MTIER_UNROLL
  for (int i = 0; i < kGroup; ++i) {
    const uint32_t code = codes[i] & 0x7FU;
    const float product = BitCast<float>(Grid<4, 3>::Widen(code, kInfinityCode)) * factor;
    // The largest values of a type were rounded up, past its end.
    const uint32_t finite = Least(BitCast<uint32_t>(product), kLargest<T>);
    const uint32_t special = Choose(code == kInfinityCode, kInfinity, kQuietNan);
    values[i] = static_cast<T>(
        BitCast<float>((codes[i] & 0x80U) << 24 | Choose(code < kInfinityCode, finite, special)));
  }
}

}  // namespace mtier::device::scaled
