#pragma once

#include <cstdint>
#include <cstring>
#include <random>
#include <string>

namespace mtier::test {

/// Bytes that differ for each seed, and repeat at no power of two.
inline std::string Pattern(uint64_t size, uint64_t seed) {
  constexpr uint64_t kPeriod = 8191;
  std::minstd_rand random(seed + 1);
  std::string bytes;
  while (bytes.size() < size && bytes.size() < kPeriod) bytes += static_cast<char>(random());
  while (bytes.size() < size) bytes += bytes.substr(0, size - bytes.size());
  return bytes;
}

}  // namespace mtier::test
