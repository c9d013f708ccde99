// The only file that is compiled for AVX2. All of xxHash's code here is private to it.
#include "common/xxh3_avx2.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace mtier {

uint64_t Xxh3WithAvx2(const void* data, size_t bytes) { return XXH3_64bits(data, bytes); }

}  // namespace mtier
