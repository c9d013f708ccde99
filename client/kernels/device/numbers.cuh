// The narrow floating types, rounded as PyTorch rounds them: to the nearest, ties to even, and from
// double by way of float.
//
// Like all of this directory it compiles for a GPU, where there is no standard library, and for the
// host. It has no branches that would keep a host compiler from vectorising a loop.
#pragma once

#ifdef __CUDACC_RTC__
#define MTIER_DEVICE __device__ __forceinline__
#define MTIER_UNROLL _Pragma("unroll")
#define MTIER_KEEP_LOOP _Pragma("unroll 1")
#else
#define MTIER_DEVICE [[gnu::always_inline]] inline
// Unrolled first, a short loop would no longer be vectorised.
#define MTIER_UNROLL _Pragma("GCC unroll 1")
#define MTIER_KEEP_LOOP
#endif

namespace mtier::device {

// What a user's text may name without a prefix.
inline namespace names {
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
}  // namespace names

MTIER_DEVICE void CopyBytes(void* to, const void* from, uint64_t bytes) {
#ifdef __CUDACC_RTC__
  memcpy(to, from, bytes);
#else
  __builtin_memcpy(to, from, bytes);
#endif
}

template <typename To, typename From>
MTIER_DEVICE To BitCast(From from) {
  To to;
  CopyBytes(&to, &from, sizeof to);
  return to;
}

template <typename T>
MTIER_DEVICE constexpr T Least(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
MTIER_DEVICE constexpr T Most(T a, T b) {
  return a < b ? b : a;
}

/// `condition ? a : b`, in a form that a host compiler does not turn into a branch.
MTIER_DEVICE uint32_t Choose(bool condition, uint32_t a, uint32_t b) {
#ifdef __CUDACC_RTC__
  return condition ? a : b;
#else
  return b ^ ((a ^ b) & (0U - static_cast<uint32_t>(condition)));
#endif
}

// Of a float's bits.
constexpr uint32_t kSign = 0x80000000;
constexpr uint32_t kInfinity = 0x7F800000;
constexpr uint32_t kQuietNan = 0x7FC00000;

/// Converts magnitudes between float and a narrower format, as if its exponent had no upper end.
template <int kExponentBits, int kMantissaBits>
struct Minifloat {
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = (128U - (1U << (kExponentBits - 1))) << 23;
  static constexpr uint32_t kLeastNormal = kRebias + (1U << 23);

  MTIER_DEVICE static uint32_t Round(uint32_t magnitude) {
#ifdef __CUDA_ARCH__
    // For sm_100, ptxas miscompiles the host's way. This is one over the least subnormal.
    constexpr uint32_t kInverse = ((254U + kMantissaBits) << 23) - kLeastNormal;
    const uint32_t subnormal =
        __float2uint_rn(BitCast<float>(magnitude) * BitCast<float>(kInverse));
#else
    // This float's last bit is worth the least subnormal, so adding to it does the rounding.
    constexpr uint32_t kRounder = kLeastNormal + (uint32_t{kDropped} << 23);
    const uint32_t subnormal =
        BitCast<uint32_t>(BitCast<float>(magnitude) + BitCast<float>(kRounder)) - kRounder;
#endif
    const uint32_t nudge = (1U << (kDropped - 1)) - 1 + ((magnitude >> kDropped) & 1);
    return Choose(magnitude < kLeastNormal, subnormal, (magnitude - kRebias + nudge) >> kDropped);
  }

  /// Codes from `first_special` up are infinity or NaN.
  MTIER_DEVICE static uint32_t Widen(uint32_t code, uint32_t first_special) {
    const uint32_t shifted = code << kDropped;
    const uint32_t subnormal =
        BitCast<uint32_t>(BitCast<float>(shifted + kLeastNormal) - BitCast<float>(kLeastNormal));
    const uint32_t special = shifted | Choose((shifted & 0x7FFFFF) != 0, kQuietNan, kInfinity);
    const uint32_t finite = Choose(code < (1U << kMantissaBits), subnormal, shifted + kRebias);
    return Choose(code >= first_special, special, finite);
  }
};

struct Float16 {
  using Bits = uint16_t;

  MTIER_DEVICE static Bits Narrow(float value) {
#ifdef __CUDA_ARCH__
    Bits bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    const auto bits = BitCast<uint32_t>(value);
    const uint32_t magnitude = bits & ~kSign;
    const uint32_t rounded = Least(Minifloat<5, 10>::Round(magnitude), 0x7C00U);
    const uint32_t nan = 0x7E00 | ((magnitude >> 13) & 0x3FF);
    return static_cast<Bits>((bits & kSign) >> 16 | (magnitude > kInfinity ? nan : rounded));
#endif
  }

  MTIER_DEVICE static float Widen(Bits bits) {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    return BitCast<float>((bits & 0x8000U) << 16 | Minifloat<5, 10>::Widen(bits & 0x7FFFU, 0x7C00));
#endif
  }
};

struct BFloat16 {
  using Bits = uint16_t;

  MTIER_DEVICE static Bits Narrow(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    Bits bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    // The NaN that PyTorch's vectorised loops give on x86.
    constexpr uint32_t kNan = 0xFFFF;
    const auto bits = BitCast<uint32_t>(value);
    const uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return static_cast<Bits>((bits & ~kSign) > kInfinity ? kNan : rounded);
#endif
  }

  MTIER_DEVICE static float Widen(Bits bits) { return BitCast<float>(uint32_t{bits} << 16); }
};

/// What is too large becomes `kOverflow`, and codes from `kFirstSpecial` up are not finite.
template <int kExponentBits, uint32_t kOverflow, uint32_t kFirstSpecial>
struct Float8 {
  using Bits = uint8_t;
  using Codes = Minifloat<kExponentBits, 7 - kExponentBits>;

  MTIER_DEVICE static Bits Narrow(float value) {
    const auto bits = BitCast<uint32_t>(value);
    const uint32_t magnitude = bits & ~kSign;
    const uint32_t rounded = Least(Codes::Round(magnitude), kOverflow);
    return static_cast<Bits>((bits & kSign) >> 24 | (magnitude > kInfinity ? 0x7F : rounded));
  }

  MTIER_DEVICE static float Widen(Bits bits) {
    return BitCast<float>((bits & 0x80U) << 24 | Codes::Widen(bits & 0x7FU, kFirstSpecial));
  }
};

/// Converts to and from float, in which all its arithmetic is done.
template <typename Format>
struct Narrow {
  Narrow() = default;
  MTIER_DEVICE Narrow(float value) : bits(Format::Narrow(value)) {}
  template <typename Other>
  MTIER_DEVICE Narrow(Narrow<Other> other) : Narrow(static_cast<float>(other)) {}
  MTIER_DEVICE operator float() const { return Format::Widen(bits); }

  typename Format::Bits bits;
};

inline namespace names {
using float64 = double;
using float32 = float;
using float16 = Narrow<Float16>;
using bfloat16 = Narrow<BFloat16>;
using float8_e5m2 = Narrow<Float8<5, 0x7C, 0x7C>>;
using float8_e4m3fn = Narrow<Float8<4, 0x7F, 0x7F>>;
using float8_e4m3fn_saturated = Narrow<Float8<4, 0x7E, 0x7F>>;
}  // namespace names

/// Between any two floating types of different widths.
template <typename To, typename From>
MTIER_DEVICE To Cast(From from) {
  return static_cast<To>(static_cast<float>(from));
}

}  // namespace mtier::device
