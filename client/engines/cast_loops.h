// The CPU's casts, made of the same element code as the GPU's.
#pragma once

#include <cstdint>

#include "mtier/dtype.h"

namespace mtier::client {

struct CastLoops {
  using Loop = void (*)(void* to, const void* from, uint64_t count);

  Loop narrow = nullptr;
  Loop widen = nullptr;
};

/// For two types of which Narrows is true, with the widest vectors that this CPU has.
CastLoops FindCastLoops(mtier_dtype own, mtier_dtype stored);

}  // namespace mtier::client
