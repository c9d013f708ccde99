#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>

namespace mtier::test {

/// Bytes that differ for each seed, and repeat at no power of two.
inline std::string Pattern(uint64_t size, uint64_t seed) {
  constexpr uint64_t kPeriod = 8191;
  std::string bytes(std::min(size, kPeriod), '\0');
  // Unoptimised and under TSan, the generators of <random> would take most of some tests' time.
  for (char *next = bytes.data(), *end = next + bytes.size(); next != end; ++next) {
    seed = seed * 6364136223846793005 + 1442695040888963407;
    *next = static_cast<char>(seed >> 56);
  }
  while (bytes.size() < size) bytes += bytes.substr(0, size - bytes.size());
  return bytes;
}

}  // namespace mtier::test
