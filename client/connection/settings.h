#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace mtier::client {

/// How to reach the daemon, and what to tell it.
struct Settings {
  std::vector<std::string> sockets;  // absolute; the first with a daemon is used
  std::string job;
  std::chrono::milliseconds timeout{};
  bool observer = false;
  /// One has been met that may be started again, and so is worth waiting for.
  bool expects_daemon = false;
};

/// Takes from the environment what is null, or 0, here.
Settings ReadSettings(const char* socket, const char* job, uint64_t timeout_ms, bool observer);

}  // namespace mtier::client
