#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace mtier::ctl {

inline constexpr double kLeastInterval = 0.05;
inline constexpr double kMostInterval = 3600;

struct TopOptions {
  double interval_seconds = 1;
  /// Frames to print one after another; 0 is no end.
  std::optional<uint64_t> count;
};

/// Returns the exit status.
int Top(const std::string& socket, const TopOptions& options, bool json);

}  // namespace mtier::ctl
