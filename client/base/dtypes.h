// What libmtier and libmtier_kernels know of each mtier_dtype. Each takes any number.
#pragma once

#include <cstdint>
#include <string_view>

#include "mtier/dtype.h"

namespace mtier::client {

/// As PyTorch and the kernels name it.
std::string_view DtypeName(uint32_t dtype);
/// 0 if it is opaque or unknown.
int DtypeBytes(uint32_t dtype);
/// Whether a transfer can store elements of `own` as `stored`.
bool Narrows(uint32_t own, uint32_t stored);
/// Throws Failure if not.
void CheckNarrows(uint32_t own, uint32_t stored);

}  // namespace mtier::client
