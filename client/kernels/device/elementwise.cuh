// The elementwise kernel, around a user's hooks.
//
// A vector is as many elements as make 16 bytes of the narrowest operand, so that every operand
// moves in whole 16-byte words. A warp takes a stripe at a time. Nearly all stripes are whole and
// aligned, and those run with several vectors in flight and no test for each.
#pragma once

#include "client/kernels/device/hooks.cuh"
#include "client/kernels/device/stripes.cuh"

namespace mtier::device {

template <typename Operands>
class Elementwise;

template <typename... Operands>
class Elementwise<List<Operands...>> {
 public:
  static constexpr int kOutputs = (0 + ... + Operands::kOutput);
  static_assert(kOutputs >= 1 && kOutputs <= kMaxOutputs, "a kernel has one to four outputs");
  static_assert(sizeof...(Operands) - kOutputs <= kMaxInputs, "a kernel has at most four inputs");
  static_assert(((Operands::kOutput == (Operands::kPosition < kOutputs)) && ...),
                "the outputs come before the inputs");

  static constexpr uint64_t kSignature =
      (Signature::Form(kOutputs, kByVector, kIndexed) | ... |
       Signature::Operand(Operands::kPosition, DtypeOf<typename Operands::Type>(),
                          Operands::kBytes));

  MTIER_DEVICE explicit Elementwise(const ElementwiseArguments& arguments)
      : arguments_(arguments) {}

  MTIER_DEVICE void Run() const {
    const int64_t pairs = (arguments_.lead_in + arguments_.count - 1) / (2 * kInStripe) + 1;
    const int lane = static_cast<int>(threadIdx.x % kWarp);
    StripeScheduler scheduler(arguments_, 2 * pairs);
    for (int64_t stripe = scheduler.Next(); stripe >= 0; stripe = scheduler.Next()) {
      const int64_t first = stripe * kInStripe - arguments_.lead_in;
      const int64_t end = Least(first + kInStripe, arguments_.count);
      const bool whole = first >= 0 && end == first + kInStripe;
      if (!kIndexed && whole && (Words<Operands>::Aligned(Start<Operands>() + first) && ...)) {
        RunWhole(first, lane);
      } else if (kByVector || (kIndexed && whole)) {
        RunVectors(Most<int64_t>(first, 0), end, lane);
      } else {
        RunElements(Most<int64_t>(first, 0), end, lane);
      }
    }
  }

 private:
  // Sizes are powers of two, so each is a bit of this.
  static constexpr int kSizes = (0 | ... | Operands::kBytes);
  static constexpr int kNarrowest = kSizes & -kSizes;
  static constexpr int kWidest = kSizes >= 16  ? 16
                                 : kSizes >= 8 ? 8
                                 : kSizes >= 4 ? 4
                                 : kSizes >= 2 ? 2
                                               : 1;
  static constexpr int kInVector = kVectorBytes / kNarrowest;
  static constexpr int kInStripe = kStripeBytes / kWidest;
  static constexpr int kInRow = kWarp * kInVector;

  // More than 64 bytes of loads, or 32 elements, would take the registers that the hooks need.
  static constexpr int kLoaded = kInVector * (0 + ... + (Operands::kOutput ? 0 : Operands::kBytes));
  static constexpr int kMaxRows = Least(kInStripe / kInRow, 32 / kInVector);
  static constexpr int kInFlight = Most(1, Least(kMaxRows, kLoaded <= 16   ? 4
                                                           : kLoaded <= 32 ? 2
                                                                           : 1));

  template <typename Operand>
  using Words = Packed<typename Operand::Type, kInVector>;

  template <typename Operand>
  struct Loaded {
    Words<Operand> packed;
  };
  struct AllLoaded : Loaded<Operands>... {};

  template <typename Operand, int kCount>
  struct Values {
    typename Operand::Type items[kCount];
  };
  template <int kCount>
  struct AllValues : Values<Operands, kCount>... {};

  template <typename Operand, int kCount>
  MTIER_DEVICE static auto& Items(AllValues<kCount>& values) {
    return static_cast<Values<Operand, kCount>&>(values).items;
  }

  template <typename Operand>
  MTIER_DEVICE typename Operand::Type* Start() const {
    return static_cast<typename Operand::Type*>(arguments_.operands[Operand::kPosition]);
  }

  MTIER_DEVICE void RunWhole(int64_t first, int lane) const {
    MTIER_KEEP_LOOP
    for (int at = lane * kInVector; at < kInStripe; at += kInFlight * kInRow) {
      AllLoaded loaded[kInFlight];
      MTIER_UNROLL
      for (int row = 0; row < kInFlight; ++row) {
        (LoadWhole<Operands>(loaded[row], first + at + row * kInRow), ...);
      }
      MTIER_UNROLL
      for (int row = 0; row < kInFlight; ++row) {
        AllValues<kInVector> values{};
        (Unpack<Operands>(loaded[row], values), ...);
        Apply(values, first + at + row * kInRow, kInVector);
        (StoreWhole<Operands>(values, first + at + row * kInRow), ...);
      }
    }
  }

  MTIER_DEVICE void RunVectors(int64_t first, int64_t end, int lane) const {
    MTIER_KEEP_LOOP
    for (int64_t at = first + lane * kInVector; at < end; at += kInRow) {
      const int count =
          kByVector ? static_cast<int>(Least<int64_t>(kInVector, end - at)) : kInVector;
      AllValues<kInVector> values{};
      (LoadVector<Operands>(Items<Operands>(values), at, count), ...);
      Apply(values, at, count);
      (StoreVector<Operands>(Items<Operands>(values), at, count), ...);
    }
  }

  MTIER_DEVICE void RunElements(int64_t first, int64_t end, int lane) const {
    MTIER_KEEP_LOOP
    for (int64_t at = first + lane; at < end; at += kWarp) {
      AllValues<1> values{};
      (LoadElement<Operands>(Items<Operands>(values)[0], at), ...);
      Apply(values, at, 1);
      (StoreElement<Operands>(Items<Operands>(values)[0], at), ...);
    }
  }

  template <int kCount>
  MTIER_DEVICE void Apply(AllValues<kCount>& values, int64_t index, int count) const {
    if constexpr (kByElement) {
      MTIER_UNROLL
      for (int i = 0; i < kCount; ++i) {
        Call(::element, index + i, int64_t{arguments_.sideband.value},
             Items<Operands>(values)[i]...);
      }
    } else if constexpr (kCount == kInVector) {
      Call(::vector, index, count, arguments_.sideband, Items<Operands>(values)...);
    }
  }

  template <typename Operand>
  MTIER_DEVICE void LoadWhole(Loaded<Operand>& loaded, int64_t index) const {
    if constexpr (!Operand::kOutput) loaded.packed.Load(Start<Operand>() + index);
  }

  template <typename Operand>
  MTIER_DEVICE static void Unpack(const Loaded<Operand>& loaded, AllValues<kInVector>& values) {
    if constexpr (!Operand::kOutput) loaded.packed.Unpack(Items<Operand>(values));
  }

  template <typename Operand>
  MTIER_DEVICE void StoreWhole(AllValues<kInVector>& values, int64_t index) const {
    if constexpr (Operand::kOutput) {
      Words<Operand> packed;
      packed.Pack(Items<Operand>(values));
      packed.Store(Start<Operand>() + index);
    }
  }

  template <typename Operand>
  MTIER_DEVICE int64_t SourceOf(int64_t index) const {
    if constexpr (kIndexed) {
      return Call(::input_index, Operand::kPosition - kOutputs, index, arguments_.sideband);
    } else {
      return index;
    }
  }

  // An index outside the input gives 0.
  template <typename Operand>
  MTIER_DEVICE void LoadElement(typename Operand::Type& item, int64_t index) const {
    if constexpr (!Operand::kOutput) {
      const int64_t source = SourceOf<Operand>(index);
      if (!kIndexed || (source >= 0 && source < arguments_.lengths[Operand::kPosition])) {
        item = Start<Operand>()[source];
      }
    }
  }

  // The hook is asked about every element, and where its answers are in a row they move as one.
  template <typename Operand>
  MTIER_DEVICE void LoadVector(typename Operand::Type (&items)[kInVector], int64_t index,
                               int count) const {
    if constexpr (!Operand::kOutput && !kIndexed) {
      LoadSome(items, Start<Operand>() + index, count);
    } else if constexpr (!Operand::kOutput) {
      const int64_t source = SourceOf<Operand>(index);
      bool in_a_row = source >= 0 && source <= arguments_.lengths[Operand::kPosition] - count;
      MTIER_KEEP_LOOP
      for (int i = 1; i < count && in_a_row; ++i) {
        in_a_row = SourceOf<Operand>(index + i) == source + i;
      }
      if (in_a_row) return LoadSome(items, Start<Operand>() + source, count);
      MTIER_UNROLL
      for (int i = 0; i < kInVector; ++i) {
        if (i < count) LoadElement<Operand>(items[i], index + i);
      }
    }
  }

  template <typename Operand>
  MTIER_DEVICE void StoreVector(const typename Operand::Type (&items)[kInVector], int64_t index,
                                int count) const {
    if constexpr (Operand::kOutput) StoreSome(items, Start<Operand>() + index, count);
  }

  template <typename Operand>
  MTIER_DEVICE void StoreElement(const typename Operand::Type& item, int64_t index) const {
    if constexpr (Operand::kOutput) Start<Operand>()[index] = item;
  }

  const ElementwiseArguments& arguments_;
};

using UsersKernel = Elementwise<UsersOperands>;

/// Never launched. The host asks NVRTC for its mangled name, and reads the signature there.
template <uint64_t kSignature>
__global__ void Describe() {}

}  // namespace mtier::device

extern "C" __global__ void __launch_bounds__(mtier::device::kMaxThreads, 1)
    mtier_kernel(const MTIER_IN_PLACE mtier::device::ElementwiseArguments arguments) {
  mtier::device::UsersKernel(arguments).Run();
}
