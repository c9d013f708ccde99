#pragma once

namespace mtier::ctl {

inline constexpr int kFailed = 1;
inline constexpr int kWrongUsage = 2;
inline constexpr int kNoDaemon = 3;

}  // namespace mtier::ctl
