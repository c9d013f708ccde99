// The CPU's casts, made of the same element code as the GPU's.
#include "client/engines/cast.h"
#include "client/kernels/device/scaled.cuh"

namespace mtier::client {
namespace {

using namespace device::scaled;
using device::CopyBytes;

template <typename To, typename From>
struct Plain {
  MTIER_DEVICE static void Run(void* to, const void* from, uint64_t count) {
    auto* __restrict out = static_cast<To*>(to);
    const auto* __restrict in = static_cast<const From*>(from);
    for (uint64_t i = 0; i < count; ++i) out[i] = device::Cast<To>(in[i]);
  }
};

template <typename Value, bool kEncodes>
struct Scaled {
  MTIER_DEVICE static void Run(void* to, const void* from, uint64_t count) {
    auto* record = static_cast<uint8_t*>(kEncodes ? to : const_cast<void*>(from));
    auto* own = static_cast<Value*>(kEncodes ? const_cast<void*>(from) : to);
    for (; count >= kInRecord; count -= kInRecord, record += kRecordBytes, own += kInRecord) {
      Whole(record, own);
    }
    if (count == 0) return;
    uint8_t last_record[kRecordBytes] = {};
    Value last_values[kInRecord] = {};
    kEncodes ? CopyBytes(last_values, own, count * sizeof(Value))
             : CopyBytes(last_record, record, kHeaderBytes + count);
    Whole(last_record, last_values);
    kEncodes ? CopyBytes(record, last_record, kHeaderBytes + count)
             : CopyBytes(own, last_values, count * sizeof(Value));
  }

  MTIER_DEVICE static void Whole(uint8_t* __restrict record, Value* __restrict own) {
    for (int group = 0; group < kGroupsInRecord; ++group) {
      auto& values = *reinterpret_cast<Value(*)[kGroup]>(own + group * kGroup);
      auto& codes = *reinterpret_cast<uint8_t(*)[kGroup]>(record + kHeaderBytes + group * kGroup);
      if constexpr (kEncodes) {
        record[group] = Encode(values, codes);
      } else {
        Decode(record[group], codes, values);
      }
    }
    if constexpr (kEncodes) record[kGroupsInRecord] = kLeastScale;
  }
};

template <typename Body>
void Portable(void* to, const void* from, uint64_t count) {
  Body::Run(to, from, count);
}

#if defined(__x86_64__)
template <typename Body>
[[gnu::target("avx2")]] void WithAvx2(void* to, const void* from, uint64_t count) {
  Body::Run(to, from, count);
}
#endif

template <typename Body>
CastLoops::Loop Best() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return WithAvx2<Body>;
#endif
  return Portable<Body>;
}

template <typename Own, typename Stored>
CastLoops Pair() {
  if constexpr (sizeof(Stored) < sizeof(Own)) {
    return {Best<Plain<Stored, Own>>(), Best<Plain<Own, Stored>>()};
  } else {
    return {};
  }
}

template <typename Own>
CastLoops From(mtier_dtype stored) {
  switch (stored) {
    case MTIER_FLOAT32:
      return Pair<Own, float>();
    case MTIER_FLOAT16:
      return Pair<Own, device::float16>();
    case MTIER_BFLOAT16:
      return Pair<Own, device::bfloat16>();
    case MTIER_FLOAT8_E5M2:
      return Pair<Own, device::float8_e5m2>();
    case MTIER_FLOAT8_E4M3FN:
      return Pair<Own, device::float8_e4m3fn>();
    case MTIER_FLOAT8_E4M3FN_SATURATED:
      return Pair<Own, device::float8_e4m3fn_saturated>();
    default:
      return {Best<Scaled<Own, true>>(), Best<Scaled<Own, false>>()};
  }
}

}  // namespace

CastLoops FindCastLoops(mtier_dtype own, mtier_dtype stored) {
  switch (own) {
    case MTIER_FLOAT64:
      return From<double>(stored);
    case MTIER_FLOAT32:
      return From<float>(stored);
    case MTIER_FLOAT16:
      return From<device::float16>(stored);
    default:
      return From<device::bfloat16>(stored);
  }
}

}  // namespace mtier::client
