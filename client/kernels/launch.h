// Sizes a launch, chooses between the plain and the side-aware kernel, and queues it. Each function
// is as in <mtier/kernels.h>, and throws Failure.
#pragma once

#include <cstdint>

#include "mtier/kernels.h"

namespace mtier::kernels {

void Launch(mtier_kernel id, const mtier_launch& launch);

void LaunchCast(void* to, mtier_dtype to_dtype, const void* from, mtier_dtype from_dtype,
                uint64_t count, uint32_t forced_sm_per_side, const mtier_stream& stream);

}  // namespace mtier::kernels
