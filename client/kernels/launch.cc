#include "client/kernels/launch.h"

#include <algorithm>
#include <bit>

#include "client/base/dtypes.h"
#include "client/kernels/device/scaled.cuh"
#include "client/kernels/kernel.h"
#include "client/kernels/l2.h"
#include "common/cuda/driver.h"
#include "common/failure.h"
#include "common/protocol.h"
#include "common/sizes.h"

namespace mtier::kernels {
namespace {

using device::kGroupThreads;
using device::kMaxThreads;

constexpr uint32_t kMaxGroups = kMaxThreads / kGroupThreads;
// Below this, the work queues would cost more than they save.
constexpr uint64_t kMinSideAware = 256 * kKiB;

// As many blocks as have work, up to what the GPU holds at once.
LaunchShape ShapeFor(uint64_t threads_with_work, unsigned threads, const mtier_launch& launch) {
  uint64_t blocks = std::min<uint64_t>(RoundUp(threads_with_work, threads) / threads,
                                       SmCount(launch.stream.device) * (kMaxThreads / threads));
  if (launch.forced_sm_per_side != 0) {
    blocks = std::min(blocks, uint64_t{2} * launch.forced_sm_per_side);
  }
  return {static_cast<unsigned>(blocks), threads};
}

bool IsOn(int device, const mtier_operand& operand) {
  unsigned type = 0;
  int owner = -1;
  const auto ask = [&](void* answer, CUpointer_attribute attribute) {
    return cuda::Api().PointerGetAttribute(answer, attribute, Address(operand)) == CUDA_SUCCESS;
  };
  return ask(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE) && type == CU_MEMORYTYPE_DEVICE &&
         ask(&owner, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) && owner == device;
}

// Aligns the stripes with one of the widest operands, and makes the launch side-aware if it can be.
// It prefers an input, since a read from the far side stalls a warp and a write does not.
void PlanWork(device::ElementwiseArguments& arguments, device::Signature signature,
              const Operands& operands, uint64_t widest, const mtier_launch& launch) {
  const int device = launch.stream.device;
  const uint64_t bytes = operands.count * widest;
  const size_t candidates = signature.indexed() ? launch.output_count : operands.all.size();
  uint64_t guide = 0;
  for (size_t position = candidates; position-- > 0 && arguments.queues == nullptr;) {
    if (operands.all[position].item_bytes != widest) continue;
    guide = Address(operands.all[position]);
    if (bytes < kMinSideAware) continue;
    L2Cache::Of(device).MakeSideAware(arguments, guide, bytes,
                                      static_cast<CUstream>(launch.stream.handle),
                                      (launch.flags & MTIER_WRONG_SIDE) != 0);
  }
  const auto is_here = [device](const mtier_operand& operand) { return IsOn(device, operand); };
  if (arguments.queues != nullptr && !std::ranges::all_of(operands.all, is_here)) {
    arguments.queues = nullptr;
  }
  // A vector hook's vectors start at the same indexes, wherever the memory lies.
  const uint64_t narrowest =
      std::ranges::min(operands.all, {}, &mtier_operand::item_bytes).item_bytes;
  const uint64_t step = signature.by_vector() ? device::kVectorBytes / narrowest : 1;
  arguments.lead_in = static_cast<int64_t>(RoundDown(guide % device::kPairBytes / widest, step));
}

void Queue(Kernel& kernel, const Operands& operands, const mtier_launch& launch) {
  const int device = launch.stream.device;
  kernel.Load(device);
  if (operands.count == 0) return;
  device::ElementwiseArguments arguments = {
      .count = static_cast<int64_t>(operands.count),
      .sideband = {launch.sideband, static_cast<int64_t>(launch.sideband_bytes),
                   launch.sideband_value}};
  uint64_t widest = 1;
  for (int position = 0; const mtier_operand& operand : operands.all) {
    arguments.operands[position] = operand.pointer;
    arguments.lengths[position++] = static_cast<int64_t>(operand.length);
    widest = std::max<uint64_t>(widest, operand.item_bytes);
  }
  PlanWork(arguments, kernel.signature(), operands, widest, launch);
  const uint64_t stripes = (arguments.lead_in + operands.count) * widest / device::kStripeBytes + 1;
  // Small blocks spread over the GPU and fit beside other kernels. With few SMs, each is filled.
  const unsigned usual_groups = launch.forced_sm_per_side == 0 ? 1 : kMaxGroups;
  const unsigned groups = launch.parallel_chunks != 0 ? launch.parallel_chunks : usual_groups;
  kernel.Launch(device, ShapeFor(stripes * device::kWarp, groups * kGroupThreads, launch),
                static_cast<CUstream>(launch.stream.handle), &arguments);
}

// Turns the operands into the largest units that their addresses and length allow.
Kernel& CopyKernel(Operands& operands) {
  const uint64_t bytes = operands.count * operands.all[0].item_bytes;
  const uint32_t unit = 1U << std::countr_zero(Address(operands.all[0]) | Address(operands.all[1]) |
                                               bytes | device::kVectorBytes);
  operands.count = bytes / unit;
  for (mtier_operand& operand : operands.all) {
    operand = {operand.pointer, operands.count, MTIER_OPAQUE, unit};
  }
  return Kernel::Copy(static_cast<int>(unit));
}

}  // namespace

void Launch(mtier_kernel id, const mtier_launch& launch) {
  Kernel* const own = id == MTIER_COPY_KERNEL ? nullptr : &Kernel::Find(id);
  Operands operands =
      CheckOperands(own != nullptr ? own->signature() : CopySignature(launch), launch);
  if (launch.parallel_chunks > kMaxGroups) {
    Fail(Code::kInvalidArgument, "parallel_chunks is {}. Give 1 to {}, or 0 to leave it to mtier",
         launch.parallel_chunks, kMaxGroups);
  }
  if (launch.stream.device == MTIER_HOST) {
    cuda::Api();  // which says so if there is no GPU at all
    Fail(Code::kInvalidArgument,
         "the operands are on the CPU, and kernels run on a GPU. Move them");
  }
  const cuda::DeviceScope scope(launch.stream.device);
  Kernel& kernel = own != nullptr ? *own : CopyKernel(operands);
  Queue(kernel, operands, launch);
}

void LaunchCast(void* to, mtier_dtype to_dtype, const void* from, mtier_dtype from_dtype,
                uint64_t count, uint32_t forced_sm_per_side, const mtier_stream& stream) {
  const bool widens = client::Narrows(to_dtype, from_dtype);
  if (!widens) client::CheckNarrows(from_dtype, to_dtype);
  const auto operand = [count](const void* pointer, mtier_dtype dtype) {
    const auto bytes = static_cast<uint32_t>(client::DtypeBytes(dtype));
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    if (count > kMaxBytes / bytes || (count > 0 && (address == 0 || address % bytes != 0))) {
      Fail(Code::kInvalidArgument, "{} elements of {} cannot lie at {:#x}", count,
           client::DtypeName(dtype), address);
    }
    return mtier_operand{const_cast<void*>(pointer), count, dtype, bytes};
  };
  const Operands operands = {{operand(to, to_dtype), operand(from, from_dtype)}, count};
  const mtier_launch launch = {
      .stream = stream, .output_count = 1, .forced_sm_per_side = forced_sm_per_side};
  const cuda::DeviceScope scope(stream.device);
  Kernel& kernel = Kernel::Cast(to_dtype, from_dtype);
  if (to_dtype != MTIER_SCALED_FP8 && from_dtype != MTIER_SCALED_FP8) {
    return Queue(kernel, operands, launch);
  }
  kernel.Load(stream.device);
  if (count == 0) return;
  namespace scaled = device::scaled;
  device::ScaledArguments arguments = {operands.all[widens ? 0 : 1].pointer,
                                       static_cast<uint8_t*>(operands.all[widens ? 1 : 0].pointer),
                                       static_cast<int64_t>(count)};
  const uint64_t slots = (count / scaled::kInRecord + 1) * scaled::kHeaderBytes;
  kernel.Launch(stream.device, ShapeFor(slots, device::kScalingThreads, launch),
                static_cast<CUstream>(stream.handle), &arguments);
}

}  // namespace mtier::kernels
