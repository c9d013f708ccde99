// Finds the functions that a user's text has defined, and reads the operands off their parameters.
// This file comes after that text.
#pragma once

#include "client/kernels/device/hardware.cuh"
#include "mtier/dtype.h"

// Those of CUDA's own headers, in case the text includes them.
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

// `::element` finds one of these only if the text has none. A hook is thus found by its name alone,
// and one with the wrong parameters is an error instead of being passed over.
namespace mtier::device::absent {
struct Absent {};
constexpr Absent element, vector, input_index;
}  // namespace mtier::device::absent
using namespace mtier::device::absent;

namespace mtier::device {

template <typename A, typename B>
constexpr bool kSame = false;
template <typename A>
constexpr bool kSame<A, A> = true;

template <typename T, typename... Others>
constexpr bool kAnyOf = (kSame<T, Others> || ...);

constexpr bool kByElement = !kSame<decltype(::element), const Absent>;
constexpr bool kByVector = !kSame<decltype(::vector), const Absent>;
constexpr bool kIndexed = !kSame<decltype(::input_index), const Absent>;

static_assert(kByElement != kByVector, "define one function named element, or one named vector");
static_assert(!kIndexed || kSame<decltype(::input_index), int64_t(int, int64_t, Sideband)>,
              "declare: int64_t input_index(int input, int64_t index, Sideband sideband)");

template <typename T>
MTIER_DEVICE constexpr mtier_dtype DtypeOf() {
  if (kSame<T, double>) return MTIER_FLOAT64;
  if (kSame<T, float>) return MTIER_FLOAT32;
  if (kAnyOf<T, float16, __half>) return MTIER_FLOAT16;
  if (kAnyOf<T, bfloat16, __nv_bfloat16>) return MTIER_BFLOAT16;
  if (kAnyOf<T, float8_e5m2, __nv_fp8_e5m2>) return MTIER_FLOAT8_E5M2;
  if (kAnyOf<T, float8_e4m3fn, float8_e4m3fn_saturated, __nv_fp8_e4m3>) return MTIER_FLOAT8_E4M3FN;
  if (kSame<T, bool>) return MTIER_BOOL;
  if (kAnyOf<T, signed char, char>) return MTIER_INT8;
  if (kSame<T, short>) return MTIER_INT16;
  if (kSame<T, int>) return MTIER_INT32;
  if (kAnyOf<T, long, long long>) return MTIER_INT64;
  if (kSame<T, unsigned char>) return MTIER_UINT8;
  if (kSame<T, unsigned short>) return MTIER_UINT16;
  if (kSame<T, unsigned>) return MTIER_UINT32;
  if (kAnyOf<T, unsigned long, unsigned long long>) return MTIER_UINT64;
  return MTIER_OPAQUE;
}

template <typename T, bool kWritten, bool kPointed>
struct ParameterKind {
  using Type = T;
  static constexpr bool kOutput = kWritten;
  static constexpr bool kArray = kPointed;
};
template <typename T>
struct KindOf : ParameterKind<T, false, false> {};
template <typename T>
struct KindOf<const T&> : ParameterKind<T, false, false> {};
template <typename T>
struct KindOf<T&> : ParameterKind<T, true, false> {};
template <typename T>
struct KindOf<const T*> : ParameterKind<T, false, true> {};
template <typename T>
struct KindOf<T*> : ParameterKind<T, true, true> {};

template <int kAt, typename Parameter>
struct Operand : KindOf<Parameter> {
  static constexpr int kPosition = kAt;
  static constexpr int kBytes = sizeof(typename KindOf<Parameter>::Type);

  static_assert(kBytes <= kVectorBytes && (kBytes & (kBytes - 1)) == 0,
                "an element has 1, 2, 4, 8 or 16 bytes");
  static_assert(KindOf<Parameter>::kArray == kByVector,
                "element takes T& for an output and T for an input; vector takes T* and const T*");
};

template <typename... Operands>
struct List {};

template <typename Numbered, typename... Parameters>
struct Enumerate {
  using Result = Numbered;
};
template <typename... Done, typename Next, typename... Rest>
struct Enumerate<List<Done...>, Next, Rest...>
    : Enumerate<List<Done..., Operand<sizeof...(Done), Next>>, Rest...> {};

template <typename Element, typename Vector>
struct Hooks {
  static_assert(kByElement == kByVector || sizeof(Hooks*) == 0,
                "declare: void element(int64_t index, int64_t sideband, Out& out..., In in...), or "
                "void vector(int64_t index, int count, Sideband sideband, Out* out..., "
                "const In* in...)");
};
template <typename Index, typename Value, typename... Parameters>
struct Hooks<void(Index, Value, Parameters...), const Absent> : Enumerate<List<>, Parameters...> {};
template <typename Index, typename Count, typename Side, typename... Parameters>
struct Hooks<const Absent, void(Index, Count, Side, Parameters...)>
    : Enumerate<List<>, Parameters...> {};

using UsersOperands = Hooks<decltype(::element), decltype(::vector)>::Result;

// Through a template, so that a call to an absent one is never looked at.
template <typename Function, typename... Arguments>
MTIER_DEVICE auto Call(Function& function, Arguments&&... arguments) {
  return function(arguments...);
}

}  // namespace mtier::device
