// Block-scaled FP8. Each group of 16 elements shares a power of two, chosen so that its largest
// finite element is just in range. The elements are E4M3, but with 448 given up to mean infinity,
// since masks and log-probabilities hold those.
//
// A finite mask, such as -1e9, would turn its neighbours to 0. So in a masked group only the masks
// use the scale. The other elements have a fixed one, which suits what goes into an exponential.
// Such a group is known by having none of the codes that the largest element otherwise gets.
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

/// The scale of a group of zeros. It also fills a header where there is no group.
constexpr uint32_t kLeastScale = 1;
constexpr uint32_t kInfinityCode = 0x7E;
constexpr uint32_t kNanCode = 0x7F;

/// The largest element of an ordinary group has at least this code, unless its scale is the least.
constexpr uint32_t kLeastTopCode = 0x75;

/// Below this scale, a group is as precise as a masked one.
constexpr uint32_t kLeastMaskedScale = 129;
/// The fixed scale of a masked group's other elements, and the largest magnitude that fits it.
constexpr float kUnmaskedFactor = 2;
constexpr float kLargestUnmasked = 144;
/// A mask is negative, and would have an ordinary code from this up: a third of the largest will
/// do.
constexpr uint32_t kLeastMaskCode = 0x68;
/// Those 22 codes are folded into the 11 from here up, with the sign bit as their lowest.
constexpr uint32_t kFirstFoldedCode = 0x6A;

/// The bits, as a float's, of the largest finite T.
template <typename T>
constexpr uint32_t kLargest = 0x7F7FFFFF;
template <>
inline constexpr uint32_t kLargest<bfloat16> = 0x7F7F0000;
template <>
inline constexpr uint32_t kLargest<float16> = 0x477FE000;

/// Turns ordinary codes into those of a masked group, unless that would pass the error bound.
template <typename T>
MTIER_DEVICE void EncodeMasked(const T (&values)[kGroup], float largest,
                               uint32_t (&codes)[kGroup]) {
  const auto most = BitCast<uint32_t>(kLargestUnmasked);
  // A larger element is clamped to `most`. That keeps the error bound only up to this magnitude.
  const uint32_t most_to_cut = Most(most, BitCast<uint32_t>(largest / (1 << 17)));
  uint32_t masked[kGroup];
  uint32_t misfits = 0;
  MTIER_UNROLL
  for (int i = 0; i < kGroup; ++i) {
    const auto bits = BitCast<uint32_t>(static_cast<float>(values[i]));
    const uint32_t magnitude = bits & ~kSign;
    const bool is_mask = codes[i] >= (0x80U | kLeastMaskCode);
    const uint32_t place = (codes[i] & 0x7FU) - kLeastMaskCode;
    const uint32_t mask = (place & 1U) << 7 | (kFirstFoldedCode + (place >> 1));
    const float cut = BitCast<float>(Least(magnitude, most)) / kUnmaskedFactor;
    const uint32_t other = (codes[i] & 0x80U) | Minifloat<4, 3>::Round(BitCast<uint32_t>(cut));
    masked[i] = Choose(magnitude < kInfinity, Choose(is_mask, mask, other), codes[i]);
    misfits |= Choose(is_mask, 0, Choose(magnitude < kInfinity, magnitude, 0) > most_to_cut);
  }
  MTIER_UNROLL
  for (int i = 0; i < kGroup; ++i) codes[i] = Choose(misfits == 0, masked[i], codes[i]);
}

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
        Minifloat<4, 3>::Round(BitCast<uint32_t>(BitCast<float>(magnitude) * inverse));
    const uint32_t special = Choose(magnitude == kInfinity, kInfinityCode, kNanCode);
    own = (own & kSign) >> 24 | Choose(magnitude < kInfinity, finite, special);
  }
  if (scale >= kLeastMaskedScale) EncodeMasked(values, BitCast<float>(largest), bits);
  MTIER_UNROLL
  for (int i = 0; i < kGroup; ++i) codes[i] = static_cast<uint8_t>(bits[i]);
  return static_cast<uint8_t>(scale);
}

MTIER_DEVICE bool IsMasked(uint8_t scale, const uint8_t (&codes)[kGroup]) {
  if (scale < kLeastMaskedScale) return false;
  uint32_t tops = 0;
  MTIER_UNROLL
  for (const uint32_t code : codes) {
    tops |= Choose((code & 0x7FU) - kLeastTopCode < kInfinityCode - kLeastTopCode, 1, 0);
  }
  return tops == 0;
}

template <typename T>
MTIER_DEVICE T DecodeOne(uint32_t signed_code, float factor) {
  const uint32_t code = signed_code & 0x7FU;
  const float product = BitCast<float>(Minifloat<4, 3>::Widen(code, kInfinityCode)) * factor;
  // The largest values of a type were rounded up, past its end.
  const uint32_t finite = Least(BitCast<uint32_t>(product), kLargest<T>);
  const uint32_t special = Choose(code == kInfinityCode, kInfinity, kQuietNan);
  return static_cast<T>(
      BitCast<float>((signed_code & 0x80U) << 24 | Choose(code < kInfinityCode, finite, special)));
}

template <typename T>
MTIER_DEVICE void Decode(uint8_t scale, const uint8_t (&codes)[kGroup], T (&values)[kGroup]) {
  const uint32_t factor = uint32_t{scale} << 23;
  if (!IsMasked(scale, codes)) {
    MTIER_UNROLL
    for (int i = 0; i < kGroup; ++i) values[i] = DecodeOne<T>(codes[i], BitCast<float>(factor));
    return;
  }
  MTIER_UNROLL
  for (int i = 0; i < kGroup; ++i) {
    const uint32_t folded = (codes[i] & 0x7FU) - kFirstFoldedCode;
    const bool is_mask = folded < kLeastTopCode - kFirstFoldedCode;
    const uint32_t mask = 0x80U | (kLeastMaskCode + (folded << 1 | uint32_t{codes[i]} >> 7));
    values[i] =
        DecodeOne<T>(Choose(is_mask, mask, codes[i]),
                     BitCast<float>(Choose(is_mask, factor, BitCast<uint32_t>(kUnmaskedFactor))));
  }
}

}  // namespace mtier::device::scaled
