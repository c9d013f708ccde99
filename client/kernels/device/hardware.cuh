// What kernels need beyond CUDA's own built-ins.
#pragma once

#include "client/kernels/device/arguments.cuh"

// Lets a kernel index its arguments where they lie, instead of in a copy for each thread.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 700
#define MTIER_IN_PLACE __grid_constant__
#else
#define MTIER_IN_PLACE
#endif

namespace mtier::device {

#ifdef __CUDA_ARCH__
MTIER_DEVICE uint32_t SmId() {
  uint32_t id;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
  return id;
}

// In assembly, since the compiler splits a word that it sees being put together from parts.
MTIER_DEVICE uint4 LoadWord(const uint4* from) {
  uint4 word;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
               : "l"(from)
               : "memory");
  return word;
}
MTIER_DEVICE void StoreWord(uint4* to, uint4 word) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w)
               : "memory");
}
#else
// Whoever runs a kernel on the host supplies these.
uint32_t SmId();
uint4 LoadWord(const uint4* from);
void StoreWord(uint4* to, uint4 word);
#endif

MTIER_DEVICE int64_t ThreadInGrid() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
MTIER_DEVICE int64_t ThreadsInGrid() { return int64_t{gridDim.x} * blockDim.x; }

/// Elements that move 16 bytes at a time. They wait in registers as they came, since unpacking them
/// would wait for the load.
template <typename T, int kCount>
struct Packed {
  static constexpr int kWords = kCount * sizeof(T) / kVectorBytes;

  MTIER_DEVICE static bool Aligned(const T* address) {
    return reinterpret_cast<uint64_t>(address) % kVectorBytes == 0;
  }
  MTIER_DEVICE void Load(const T* from) {
    MTIER_UNROLL
    for (int i = 0; i < kWords; ++i) words[i] = LoadWord(reinterpret_cast<const uint4*>(from) + i);
  }
  MTIER_DEVICE void Store(T* to) const {
    MTIER_UNROLL
    for (int i = 0; i < kWords; ++i) StoreWord(reinterpret_cast<uint4*>(to) + i, words[i]);
  }
  MTIER_DEVICE void Unpack(T (&items)[kCount]) const { CopyBytes(items, words, sizeof words); }
  MTIER_DEVICE void Pack(const T (&items)[kCount]) { CopyBytes(words, items, sizeof words); }

  uint4 words[kWords];
};

/// The first `count` of `items`, at any alignment. The rest are loaded as 0.
template <typename T, int kCount>
MTIER_DEVICE void LoadSome(T (&items)[kCount], const T* from, int count) {
  if (count == kCount && Packed<T, kCount>::Aligned(from)) {
    Packed<T, kCount> packed;
    packed.Load(from);
    return packed.Unpack(items);
  }
  MTIER_UNROLL
  for (int i = 0; i < kCount; ++i) items[i] = i < count ? from[i] : T{};
}

template <typename T, int kCount>
MTIER_DEVICE void StoreSome(const T (&items)[kCount], T* to, int count) {
  if (count == kCount && Packed<T, kCount>::Aligned(to)) {
    Packed<T, kCount> packed;
    packed.Pack(items);
    return packed.Store(to);
  }
  MTIER_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (i < count) to[i] = items[i];
  }
}

}  // namespace mtier::device
