#pragma once

#include <chrono>
#include <string>

#include "common/text.h"
#include "mtier/mtier.hpp"

namespace mtier::ctl {

/// A client for commands that have better things to do than wait for a daemon that is stuck.
/// MTIER_TIMEOUT overrides `patience`, and an empty `socket` is the usual one.
inline Client Observe(const std::string& socket, std::chrono::milliseconds patience) {
  mtier_connect_options options = MTIER_CONNECT_OPTIONS_INIT;
  options.flags = MTIER_OBSERVER;
  if (!socket.empty()) options.socket = socket.c_str();
  if (Environment("MTIER_TIMEOUT").empty()) options.timeout_ms = patience.count();
  return Client(options);
}

}  // namespace mtier::ctl
