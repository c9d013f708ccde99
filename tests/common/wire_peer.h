// What the wire tests and their peer, a program of its own, agree on.
#pragma once

#include <memory>
#include <string_view>

#include "common/random.h"
#include "common/wire/frames.h"
#include "common/wire/tls.h"
#include "common/wire/ucx.h"

namespace mtier::test {

inline constexpr wire::Timeout kLongPatience(120'000);
inline constexpr uint64_t kTag = 0xfedcba9876543210;
/// More than the kernel buffers, so that a peer is nearly always in the middle of one.
inline constexpr size_t kStreamPartBytes = size_t{16} << 20;

enum PeerStatus { kPeerDone = 0, kPeerBroken = 10, kPeerRefused = 11 };

/// Each end sends a random number, and the one with the greater is the caller.
inline wire::TlsSession ShakeHands(wire::Wire& plain) {
  const auto receive = [&] { return wire::ReceiveFrame(plain, wire::kMaxFrameBytes); };
  const std::string lot = RandomBytes(16);
  wire::SendFrame(plain, lot, {});
  const bool caller = lot > receive();
  auto session = caller ? wire::TlsSession::OfCaller(wire::KeyName(""), "a token")
                        : wire::TlsSession::OfAgent("a token");
  wire::SendFrame(plain, session.Handshake(caller ? "" : receive()), {});
  const std::string last = session.Handshake(receive());
  if (caller) wire::SendFrame(plain, last, {});
  return session;
}

/// `transport` is "Tcp", "Tls" or "Ucx". The other end does the same, at the same time.
inline std::unique_ptr<wire::Wire> OpenWire(std::string_view transport, int socket,
                                            wire::Timeout timeout) {
  if (transport == "Tcp") return std::make_unique<wire::TcpWire>(socket, timeout);
  wire::TcpWire plain(socket, kLongPatience);
  if (transport == "Tls") {
    return std::make_unique<wire::TlsWire>(ShakeHands(plain), wire::TcpWire(socket, timeout));
  }
  auto ucx = wire::OpenUcxWire(socket, timeout);
  wire::SendFrame(plain, ucx->address(), {});
  ucx->Connect(wire::ReceiveFrame(plain, wire::kMaxFrameBytes), kTag);
  return ucx;
}

}  // namespace mtier::test
