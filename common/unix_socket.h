// Unix sockets at paths of any length, and packets that may carry a descriptor. Only AwaitFd
// blocks.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <string>
#include <string_view>

#include "common/clock.h"
#include "common/fd.h"

namespace mtier {

/// The address of a socket file. A path too long for sockaddr_un is reached through a descriptor
/// of its directory, which this holds.
class UnixAddress {
 public:
  explicit UnixAddress(const std::string& path);

  /// Each returns 0 or an errno value.
  int Bind(int socket) const;
  int Connect(int socket) const;

 private:
  sockaddr_un address_{};
  Fd directory_;
  int error_ = 0;
};

/// Sends `bytes`, with `descriptor` unless it is negative. Returns 0 or an errno value.
int SendPacket(int socket, std::string_view bytes, int descriptor = -1);

struct Packet {
  enum class State { kReceived, kNone, kClosed };
  State state = State::kNone;
  std::string bytes;
  Fd descriptor;
};

/// A packet over kMaxPacketBytes reads as a closed socket. Descriptors are dropped unless
/// `take_descriptor`, and also when the process is at its limit.
Packet ReceivePacket(int socket, bool take_descriptor);

/// Waits for poll() `events` on `fd`. False at the deadline.
bool AwaitFd(int fd, short events, Deadline deadline);

}  // namespace mtier
