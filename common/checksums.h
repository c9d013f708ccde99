// The checksums of segments that are read and written rather than mapped: one for each page. A page
// is also the unit of O_DIRECT and of a block there, so damage never reaches past one tensor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace mtier {

/// Part of the stored format, whatever the machine's own page size.
inline constexpr uint64_t kPageBytes = 4096;

using Checksum = uint32_t;
inline constexpr uint64_t kChecksumsInPage = kPageBytes / sizeof(Checksum);

/// XXH3-64.
uint64_t Hash(std::span<const std::byte> bytes);
inline uint64_t Hash(std::string_view text) { return Hash(std::as_bytes(std::span(text))); }

/// `pages` holds as many whole pages as there are `checksums`.
void ChecksumPages(const std::byte* pages, std::span<Checksum> checksums);

/// One hash for all the pages of a request to an agent.
inline uint64_t Digest(std::span<const Checksum> checksums) {
  return Hash(std::as_bytes(checksums));
}

/// A share's segment ends with its checksums. These give its size with them and without.
uint64_t WithChecksums(uint64_t data_bytes);
uint64_t WithoutChecksums(uint64_t segment_bytes);

}  // namespace mtier
