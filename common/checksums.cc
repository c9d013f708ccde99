#include "common/checksums.h"

#ifdef MTIER_XXHASH_DISPATCHES
#include <xxh_x86dispatch.h>
#else
#include <xxhash.h>
#endif

#include <bit>

#include "common/sizes.h"

namespace mtier {

static_assert(std::endian::native == std::endian::little, "checksums are stored as they lie");

uint64_t Hash(std::span<const std::byte> bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

void ChecksumPages(const std::byte* pages, std::span<Checksum> checksums) {
  for (Checksum& checksum : checksums) {
    checksum = static_cast<Checksum>(XXH3_64bits(pages, kPageBytes));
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
