#pragma once

#include <sys/socket.h>

#include <string>
#include <string_view>
#include <vector>

#include "common/fd.h"
#include "common/wire/wire.h"

namespace mtier::wire {

/// "HOST[:PORT]" as a user writes it. An IPv6 address goes in brackets, unless it has no port.
struct HostPort {
  /// Throws Failure.
  static HostPort Parse(std::string_view text, uint16_t default_port);
  std::string Text() const;

  std::string host;
  uint16_t port = 0;
};

struct Address {
  /// Numeric, in the form that HostPort reads.
  std::string Text() const;
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }

  sockaddr_storage storage{};
  socklen_t length = 0;
};

/// Never empty. Slow if the host is a name. Throws Broken.
std::vector<Address> Resolve(const HostPort& where);

/// Does not block, and is not connected yet. Throws Failure.
Fd NewSocket(const Address& address);
/// Throws Broken.
void Connect(int socket, const Address& address, Timeout timeout);

/// Has the kernel end the connection once the peer's machine has been silent for about twice
/// `timeout`. A peer that is only stopped still answers.
void KeepAlive(int socket, Timeout timeout);

/// Over a connected socket that does not block, and that it does not own.
class TcpWire final : public Wire {
 public:
  TcpWire(int socket, Timeout timeout);

  void Send(std::initializer_list<std::span<const std::byte>> parts) override;
  void Receive(std::span<std::byte> part) override;
  bool Await(Deadline deadline) override;

 private:
  void Pause(int error, short events) const;

  int socket_;
  Timeout timeout_;
};

}  // namespace mtier::wire
