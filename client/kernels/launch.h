// A launch: its operands are checked against what the kernel takes (operands.cc), and it is then
// sized, made side-aware if it can be, and queued (launch.cc). Each function throws Failure.
#pragma once

#include <vector>

#include "client/kernels/device/arguments.cuh"
#include "mtier/kernels.h"

namespace mtier::kernels {

struct Operands {
  /// Outputs, then inputs.
  std::vector<mtier_operand> all;
  /// The elements to make.
  uint64_t count = 0;
};

inline uint64_t Address(const mtier_operand& operand) {
  return reinterpret_cast<uintptr_t>(operand.pointer);
}

Operands CheckOperands(device::Signature signature, const mtier_launch& launch);
/// The copy kernel takes any type, so its signature comes from the launch's input.
device::Signature CopySignature(const mtier_launch& launch);

/// Both are as in <mtier/kernels.h>.
void Launch(mtier_kernel id, const mtier_launch& launch);
void LaunchCast(void* to, mtier_dtype to_dtype, const void* from, mtier_dtype from_dtype,
                uint64_t count, uint32_t forced_sm_per_side, const mtier_stream& stream);

}  // namespace mtier::kernels
