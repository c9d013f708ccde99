#include <algorithm>
#include <bit>
#include <span>

#include "client/base/dtypes.h"
#include "client/base/guard.h"
#include "client/kernels/launch.h"
#include "common/protocol.h"

namespace mtier::kernels {
namespace {

using device::Signature;

std::string Name(Signature signature, size_t position) {
  const size_t outputs = signature.outputs();
  return position < outputs ? fmt::format("out{}", position)
                            : fmt::format("in{}", position - outputs);
}

std::string TypeName(uint32_t dtype, uint64_t bytes) {
  if (client::DtypeBytes(dtype) != 0) return std::string(client::DtypeName(dtype));
  return fmt::format("a type of {} bytes", bytes);
}

void CheckOperand(Signature signature, int position, const mtier_operand& operand) {
  const uint32_t dtype = signature.dtype(position);
  const uint32_t bytes = signature.bytes(position);
  if (operand.item_bytes != bytes || (dtype != MTIER_OPAQUE && operand.dtype != dtype)) {
    Fail(Code::kInvalidArgument, "{} is of {}, and the kernel takes {} there",
         Name(signature, position), TypeName(operand.dtype, operand.item_bytes),
         TypeName(dtype, bytes));
  }
  if (operand.length > kMaxBytes / bytes) {
    Fail(Code::kInvalidArgument, "{} has {} elements, which is over the limit of 1 PiB",
         Name(signature, position), operand.length);
  }
  const auto address = Address(operand);
  if (operand.length > 0 && (address == 0 || address % bytes != 0)) {
    Fail(Code::kInvalidArgument, "{} is at {:#x}, where no element of {} bytes can be",
         Name(signature, position), address, bytes);
  }
}

// Returns the number of elements to make: in0's length, or with input_index or no input, out0's.
uint64_t CheckLengths(Signature signature, std::span<const mtier_operand> all) {
  const size_t outputs = signature.outputs();
  const size_t reference = signature.indexed() || all.size() == outputs ? 0 : outputs;
  const uint64_t count = all[reference].length;
  for (size_t position = 0; position < all.size(); ++position) {
    const uint64_t length = all[position].length;
    const bool output = position < outputs;
    if (output ? length >= count : signature.indexed() || length == count) continue;
    Fail(Code::kInvalidArgument, "{} has {} elements, and {} has {}. Give {} many",
         Name(signature, position), length, Name(signature, reference), count,
         output ? "at least as" : "as");
  }
  return count;
}

// Threads run in no order, so an output may share memory only with the elements that it is made of.
void CheckOverlaps(Signature signature, const Operands& operands, const mtier_launch& launch) {
  const size_t outputs = signature.outputs();
  for (size_t output = 0; output < outputs; ++output) {
    const uint64_t start = Address(operands.all[output]);
    const uint64_t end = start + operands.count * operands.all[output].item_bytes;
    const auto overlaps = [&](uint64_t address, uint64_t bytes) {
      return std::max(start, address) < std::min(end, address + bytes);
    };
    for (size_t other = output + 1; other < operands.all.size(); ++other) {
      const mtier_operand& operand = operands.all[other];
      const uint64_t bytes =
          (other < outputs ? operands.count : operand.length) * operand.item_bytes;
      const bool in_place = other >= outputs && !signature.indexed() && start == Address(operand) &&
                            end == start + bytes;
      if (in_place || !overlaps(Address(operand), bytes)) continue;
      Fail(Code::kInvalidArgument,
           "{} and {} overlap. An output may only be the very same as an input, and not with "
           "input_index",
           Name(signature, output), Name(signature, other));
    }
    if (overlaps(reinterpret_cast<uintptr_t>(launch.sideband), launch.sideband_bytes)) {
      Fail(Code::kInvalidArgument, "{} and the sideband overlap. Give each memory of its own",
           Name(signature, output));
    }
  }
}

}  // namespace

Operands CheckOperands(Signature signature, const mtier_launch& launch) {
  const uint32_t outputs = signature.outputs();
  uint32_t inputs = 0;
  while (outputs + inputs < device::kMaxOperands &&
         signature.bytes(static_cast<int>(outputs + inputs)) != 0) {
    ++inputs;
  }
  if (launch.output_count != outputs || launch.input_count != inputs) {
    Fail(Code::kInvalidArgument,
         "the kernel's outputs and inputs number {} and {}, and it was given {} and {}", outputs,
         inputs, launch.output_count, launch.input_count);
  }
  Operands operands;
  for (const auto& given : {client::CheckedArray(launch.outputs, outputs, outputs, "outputs"),
                            client::CheckedArray(launch.inputs, inputs, inputs, "inputs")}) {
    for (const mtier_operand& operand : given) {
      CheckOperand(signature, static_cast<int>(operands.all.size()), operand);
      operands.all.push_back(operand);
    }
  }
  if (launch.sideband_bytes > kMaxBytes ||
      (launch.sideband_bytes > 0 && launch.sideband == nullptr)) {
    Fail(Code::kInvalidArgument, "a sideband of {} bytes is NULL, or over the limit of 1 PiB",
         launch.sideband_bytes);
  }
  operands.count = CheckLengths(signature, operands.all);
  CheckOverlaps(signature, operands, launch);
  return operands;
}

Signature CopySignature(const mtier_launch& launch) {
  const bool given = launch.input_count > 0 && launch.inputs != nullptr;
  const mtier_operand in = given ? launch.inputs[0] : mtier_operand{.item_bytes = 1};
  if (in.dtype > MTIER_UINT64 || in.item_bytes > device::kVectorBytes ||
      !std::has_single_bit(in.item_bytes)) {
    Fail(Code::kInvalidArgument, "in0 has dtype {} and elements of {} bytes, which cannot be",
         in.dtype, in.item_bytes);
  }
  const auto operand = [&](int position) {
    return Signature::Operand(position, static_cast<int>(in.dtype),
                              static_cast<int>(in.item_bytes));
  };
  return {Signature::Form(1, false, false) | operand(0) | operand(1)};
}

}  // namespace mtier::kernels
