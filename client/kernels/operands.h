// Holds a launch's operands to what its kernel takes. Plain logic.
#pragma once

#include <span>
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

/// Both throw Failure.
Operands CheckOperands(device::Signature signature, const mtier_launch& launch);
/// That of the copy kernel, for operands like this launch's first.
device::Signature CopySignature(const mtier_launch& launch);

}  // namespace mtier::kernels
