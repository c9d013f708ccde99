// A connection to or from an agent, whatever carries it.
#pragma once

#include <chrono>
#include <cstddef>
#include <initializer_list>
#include <span>

#include "common/clock.h"
#include "common/failure.h"

namespace mtier::wire {

/// The connection is of no more use: it closed, fell silent, or carried something wrong.
class Broken : public Failure {
 public:
  explicit Broken(const std::string& cause) : Failure(Code::kUnavailable, cause) {}
};

/// Its bytes did not match their checksum.
class Corrupted : public Broken {
 public:
  using Broken::Broken;
};

using Timeout = std::chrono::milliseconds;

/// How long a peer may be silent in the middle of something, given the agent's grace period.
constexpr Timeout TimeoutForGrace(std::chrono::milliseconds grace) {
  return std::max(grace / 4, Timeout(1000));
}

/// One thread may use it at a time. Every call throws Broken, also when nothing has moved for the
/// wire's timeout, and no memory that it was given is touched once it has returned or thrown.
/// Any thread can break it with shutdown(2) on its TCP socket.
class Wire {
 public:
  virtual ~Wire() = default;

  /// Empty parts are left out. The peer takes each of the others with one Receive of its size.
  virtual void Send(std::initializer_list<std::span<const std::byte>> parts) = 0;
  virtual void Receive(std::span<std::byte> part) = 0;

  /// Whether something has come by `deadline`, which may lie beyond the wire's timeout.
  virtual bool Await(Deadline deadline) = 0;

  /// Whether a part may lie in a GPU's memory, on a thread where that GPU's context is current.
  virtual bool TakesGpuMemory() const { return false; }
};

}  // namespace mtier::wire
