#include "common/checksums.h"

#include <xxhash.h>

#include <bit>

#include "common/sizes.h"
#include "common/xxh3_avx2.h"

namespace mtier {

static_assert(std::endian::native == std::endian::little, "checksums are stored as they lie");

uint64_t Hash(std::span<const std::byte> bytes) {
#if defined(__x86_64__)
  // Nearly twice as fast as the library, which is built for any x86-64.
  if (__builtin_cpu_supports("avx2")) return Xxh3WithAvx2(bytes.data(), bytes.size());
#endif
  return XXH3_64bits(bytes.data(), bytes.size());
}

void ChecksumPages(const std::byte* pages, std::span<Checksum> checksums) {
  for (Checksum& checksum : checksums) {
    checksum = static_cast<Checksum>(Hash({pages, kPageBytes}));
    pages += kPageBytes;
  }
}

uint64_t WithChecksums(uint64_t data_bytes) {
  const uint64_t whole = RoundUp(data_bytes, kPageBytes);
  return whole + RoundUp(whole / kChecksumsInPage, kPageBytes);
}

uint64_t WithoutChecksums(uint64_t segment_bytes) {
  const uint64_t pages = segment_bytes / kPageBytes;
  return (pages - (pages + kChecksumsInPage) / (kChecksumsInPage + 1)) * kPageBytes;
}

}  // namespace mtier
