// Who made a call, and whether they are still waiting for its reply.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "common/clock.h"
#include "common/failure.h"
#include "daemon/ledger/ledger.h"

namespace mtier::daemon {

/// As they were when the client connected.
struct Credentials {
  uint32_t uid = 0;
  std::vector<uint32_t> groups;  // the primary one too
};

struct Identity {
  /// The command without its arguments, which often hold tokens.
  std::string program() const { return command.substr(0, command.find(' ')); }

  ClientId id = 0;  // 0 for a caller that has not connected, and so can hold nothing
  uint32_t pid = 0;
  Credentials credentials;
  std::string job;
  std::string command;
  bool observer = false;
  /// It is another node's client. Its calls are never passed on to a further agent, since two nodes
  /// may be each other's agent.
  bool via_agent = false;
};

struct CallContext {
  void ThrowIfCancelled() const {
    if (cancelled()) Fail(Code::kUnavailable, "the call was cancelled");
  }
  /// When it stops waiting for room, or for other calls.
  Deadline deadline() const { return start + std::chrono::seconds(20); }

  Identity client;
  std::function<bool()> cancelled = [] { return false; };
  Deadline start = Clock::now();
};

}  // namespace mtier::daemon
