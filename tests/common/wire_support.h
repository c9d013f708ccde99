#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "tests/common/support.h"
#include "tests/common/wire_peer.h"

namespace mtier::test {

using Bytes = std::vector<std::byte>;

/// Differs from place to place, and from seed to seed.
Bytes Noise(size_t size, unsigned seed = 1);

/// Both ends of a TCP connection on loopback.
struct Sockets {
  explicit Sockets(const std::string& host = "127.0.0.1");

  Fd near;
  Fd far;
};

/// Both ends of a wire, in this process.
struct Wires {
  explicit Wires(std::string_view transport, wire::Timeout near_patience = kLongPatience);

  Sockets sockets;
  std::unique_ptr<wire::Wire> near;
  std::unique_ptr<wire::Wire> far;
};

/// Runs wire_peer on the far end of `socket()`.
class Peer {
 public:
  Peer(std::string transport, std::string action, std::string program = WIRE_PEER,
       std::vector<std::string> variables = {});
  ~Peer();

  int socket() const { return sockets_.near.get(); }
  void Leave() { sockets_.near.Reset(); }
  void Signal(int signal) const;
  /// Its exit status, or minus the signal that ended it.
  int Wait();
  /// Standard output and standard error.
  std::string Output() const;

 private:
  Sockets sockets_;
  TempDirectory directory_;
  pid_t pid_ = 0;
};

/// Whether `action` throws Broken, with `part` in its message.
template <typename Action>
testing::AssertionResult Breaks(const Action& action, std::string_view part = "") {
  try {
    action();
  } catch (const wire::Broken& broken) {
    return testing::AssertionResult(std::string_view(broken.what()).find(part) != std::string::npos)
           << broken.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace mtier::test
