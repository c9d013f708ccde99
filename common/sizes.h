#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace mtier {

inline constexpr uint64_t kKiB = uint64_t{1} << 10;
inline constexpr uint64_t kMiB = uint64_t{1} << 20;
inline constexpr uint64_t kGiB = uint64_t{1} << 30;

constexpr uint64_t RoundUp(uint64_t value, uint64_t unit) {
  return (value + unit - 1) / unit * unit;
}
constexpr uint64_t RoundDown(uint64_t value, uint64_t unit) { return value / unit * unit; }

/// Reads "4096", "512MiB", "1.5 G" or "4gb", and "25%" if `whole` says of what.
/// Throws Failure on anything else, or on more than kMaxBytes.
uint64_t ParseSize(std::string_view text, std::optional<uint64_t> whole = std::nullopt);

/// "512 B", "2.0 GiB".
std::string FormatSize(uint64_t bytes);

}  // namespace mtier
