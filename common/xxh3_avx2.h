#pragma once

#include <cstddef>
#include <cstdint>

namespace mtier {

/// XXH3-64. The CPU must have AVX2.
uint64_t Xxh3WithAvx2(const void* data, size_t bytes);

}  // namespace mtier
