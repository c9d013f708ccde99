// What the host and the kernels say to each other. Each kernel is named mtier_kernel, and takes one
// of these structs by value.
#pragma once

#include "client/kernels/device/numbers.cuh"

namespace mtier::device {

constexpr int kWarp = 32;
constexpr int kGroupThreads = 256;
constexpr int kMaxThreads = 1024;
constexpr int kVectorBytes = 16;

constexpr int kMaxOutputs = 4;
constexpr int kMaxInputs = 4;
constexpr int kMaxOperands = kMaxOutputs + kMaxInputs;

/// A stripe lies on one side of the L2 cache. The two stripes of an aligned pair are on both.
constexpr int64_t kStripeBytes = 4096;
constexpr int64_t kPairBytes = 2 * kStripeBytes;
/// A page is physically contiguous.
constexpr int64_t kGpuPageBytes = int64_t{2} << 20;

constexpr int kMaxSms = 512;
constexpr int kMaxPages = 8192;

template <int kCount>
struct BitSet {
  MTIER_DEVICE uint32_t Get(uint32_t index) const { return (words[index / 32] >> index % 32) & 1; }
  MTIER_DEVICE void Set(uint32_t index, bool bit) {
    words[index / 32] |= (bit ? 1U : 0) << index % 32;
  }

  uint32_t words[kCount / 32];
};

inline namespace names {

/// The caller's integer, and its tensor as an array of whatever type is asked for.
struct Sideband {
  template <typename T>
  MTIER_DEVICE int64_t size() const {
    return bytes / int64_t{sizeof(T)};
  }
  /// Outside the tensor, this gives 0 and `set` does nothing.
  template <typename T>
  MTIER_DEVICE T get(int64_t index) const {
    T item{};
    if (index < 0 || index >= size<T>()) return item;
    if (IsAligned<T>()) return static_cast<const T*>(data)[index];
    CopyBytes(&item, static_cast<const char*>(data) + index * sizeof(T), sizeof(T));
    return item;
  }
  template <typename T>
  MTIER_DEVICE void set(int64_t index, T item) const {
    if (index < 0 || index >= size<T>()) return;
    if (IsAligned<T>()) {
      static_cast<T*>(data)[index] = item;
    } else {
      CopyBytes(static_cast<char*>(data) + index * sizeof(T), &item, sizeof(T));
    }
  }
  /// A misaligned access would end the process's use of the GPU.
  template <typename T>
  MTIER_DEVICE bool IsAligned() const {
    return reinterpret_cast<uint64_t>(data) % alignof(T) == 0;
  }

  void* data;
  int64_t bytes;
  int64_t value;
};

}  // namespace names

/// The counters by which a side-aware launch hands out its stripes. All are 0 between launches.
struct WorkQueues {
  uint32_t taken[2];  // by side
  uint32_t finished_warps;
};

struct ElementwiseArguments {
  void* operands[kMaxOperands];  // outputs, then inputs
  int64_t lengths[kMaxOperands];
  int64_t count;
  /// Work is cut as if there were this many elements ahead of the first, so that the cuts fall on
  /// the boundaries of the widest operand's memory.
  int64_t lead_in;
  Sideband sideband;

  /// Null for the plain kernel, which needs none of the rest.
  WorkQueues* queues;
  uint32_t mask;
  /// Of the first pair, from the start of the first page.
  uint32_t first_pair_offset;
  BitSet<kMaxSms> sm_sides;
  BitSet<kMaxPages> page_sides;
};

constexpr int kScalingThreads = 512;

struct ScaledArguments {
  void* values;
  uint8_t* records;
  int64_t count;
};

struct ProbeSample {
  uint64_t offset;
  uint32_t sm;
  uint32_t cycles;  // for one atomic
};

struct ProbeArguments {
  char* memory;
  /// One for each block.
  ProbeSample* samples;
  /// Always 0. As an argument, it keeps the compiler from removing the atomics.
  uint32_t zero;
};

/// What an elementwise kernel takes. It reaches the host as a number in a mangled name.
struct Signature {
  static constexpr int kOperandBits = 7;

  /// `dtype` is below 16, and `bytes` a power of two up to 16.
  MTIER_DEVICE static constexpr uint64_t Operand(int position, int dtype, int bytes) {
    uint64_t width = 1;
    while ((1 << width) <= bytes) ++width;
    return (width << 4 | dtype) << (position * kOperandBits);
  }
  MTIER_DEVICE static constexpr uint64_t Form(int outputs, bool by_vector, bool indexed) {
    const uint64_t form = outputs << 2 | (by_vector ? 2 : 0) | (indexed ? 1 : 0);
    return form << (kMaxOperands * kOperandBits);
  }

  MTIER_DEVICE int dtype(int position) const { return Field(position) & 15; }
  /// 0 past the last operand.
  MTIER_DEVICE int bytes(int position) const { return 1 << (Field(position) >> 4) >> 1; }
  MTIER_DEVICE int outputs() const { return Field(kMaxOperands) >> 2; }
  MTIER_DEVICE bool by_vector() const { return (Field(kMaxOperands) & 2) != 0; }
  MTIER_DEVICE bool indexed() const { return (Field(kMaxOperands) & 1) != 0; }

  MTIER_DEVICE int Field(int position) const {
    return static_cast<int>(code >> (position * kOperandBits)) & ((1 << kOperandBits) - 1);
  }

  uint64_t code;
};

}  // namespace mtier::device
