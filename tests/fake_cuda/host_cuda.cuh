// As much of CUDA's language as mtier's kernels use, for a host compiler. It goes ahead of their
// text.
//
// A warp's lanes run one after another, each to its end. That serves for the only way in which they
// talk: a shuffle from lane 0, whose values are kept for the others.
#pragma once

#include <math.h>
#include <stdlib.h>

#include "tests/fake_cuda/warp.h"

#define __device__
#define __host__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};

namespace fake_cuda {

struct Index {
  unsigned x;
};

struct Shuffles {
  unsigned* values;
  size_t count;
  size_t next;
};

static thread_local Warp* warp;
static thread_local Shuffles shuffles;

}  // namespace fake_cuda

static thread_local fake_cuda::Index threadIdx, blockIdx, blockDim, gridDim;

static inline unsigned __shfl_sync(unsigned lanes, unsigned value, int from) {
  fake_cuda::Shuffles& all = fake_cuda::shuffles;
  if (lanes != ~0U || from != 0) abort();
  if (threadIdx.x % 32 == 0) {
    all.values = static_cast<unsigned*>(realloc(all.values, ++all.count * sizeof value));
    all.values[all.next] = value;
  }
  if (all.next == all.count) abort();  // the lanes are out of step
  return all.values[all.next++];
}

// One warp runs at a time, so these need not be atomic.
template <typename T>
static inline T atomicExch(T* word, T value) {
  fake_cuda::warp->before_atomic(fake_cuda::warp, word, true);
  const T before = *word;
  *word = value;
  return before;
}

template <typename T>
static inline T atomicAdd(T* word, T value) {
  fake_cuda::warp->before_atomic(fake_cuda::warp, word, value != 0);
  const T before = *word;
  if (value != 0) *word = before + value;
  return before;
}

static inline void __threadfence() {}
static inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
static inline long long clock64() { return fake_cuda::warp->cycles; }

namespace mtier::device {

inline unsigned SmId() { return fake_cuda::warp->sm; }
// The alignment sanitizer stops where a GPU would fault.
inline uint4 LoadWord(const uint4* from) { return *from; }
inline void StoreWord(uint4* to, uint4 word) { *to = word; }

}  // namespace mtier::device

namespace fake_cuda {

template <typename Arguments>
constexpr size_t BytesOf(void (*)(Arguments)) {
  return sizeof(Arguments);
}

template <typename Arguments>
void RunWarp(void (*kernel)(Arguments), const void* arguments, Warp* own) {
  warp = own;
  blockIdx = {own->block};
  gridDim = {own->blocks};
  blockDim = {own->threads};
  for (unsigned lane = 0; lane < 32; ++lane) {
    threadIdx = {own->first_thread + lane};
    shuffles.next = 0;
    kernel(*static_cast<const Arguments*>(arguments));
    if (shuffles.next != shuffles.count) abort();
  }
  free(shuffles.values);
  shuffles = {};
}

}  // namespace fake_cuda
