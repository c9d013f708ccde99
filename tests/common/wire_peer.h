// What the wire tests and their peer, a program of its own, agree on.
#pragma once

#include <memory>
#include <string_view>

#include "common/wire/frames.h"
#include "common/wire/tcp.h"
#include "common/wire/ucx.h"

namespace mtier::test {

inline constexpr wire::Patience kLongPatience(120'000);
inline constexpr uint64_t kTag = 0xfedcba9876543210;
/// More than the kernel buffers, so that a peer is nearly always in the middle of one.
inline constexpr size_t kStreamPartBytes = size_t{16} << 20;

enum PeerStatus { kPeerDone = 0, kPeerBroken = 10, kPeerRefused = 11 };

/// `transport` is "Tcp" or "Ucx". The other end does the same, at the same time.
inline std::unique_ptr<wire::Wire> OpenWire(std::string_view transport, int socket,
                                            wire::Patience patience) {
  if (transport == "Tcp") return std::make_unique<wire::TcpWire>(socket, patience);
  wire::TcpWire plain(socket, kLongPatience);
  auto ucx = wire::OpenUcxWire(socket, patience);
  wire::SendFrame(plain, ucx->address(), {});
  ucx->Connect(wire::ReceiveFrame(plain, wire::kMaxFrameBytes), kTag);
  return ucx;
}

}  // namespace mtier::test
