#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "common/wire/tcp.h"
#include "daemon/config/config.h"

namespace mtier::daemon::agent {

/// The [agent] table, understood.
struct Settings {
  /// `config` has an agent. Reads the token. Throws Failure, naming the file and line or the flag.
  static Settings Read(const Config& config);

  wire::Timeout timeout() const { return wire::TimeoutForGrace(grace); }
  /// The tuning, in words.
  std::string Summary() const;

  Setting listen;
  wire::HostPort where;
  std::string token;
  bool encrypt = true;
  std::chrono::milliseconds grace{};
  uint32_t chunk = 0;  // whole pages
  uint32_t queue_depth = 0;
  uint32_t workers = 0;
  uint64_t staging = 0;  // at least one chunk
};

}  // namespace mtier::daemon::agent
