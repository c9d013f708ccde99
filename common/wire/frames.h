// Checked protobuf messages on a wire, as agent.proto describes them. Templates, since the daemon
// and libmtier each have their own build of the messages.
#pragma once

#include <string>
#include <string_view>

#include "common/protocol.h"
#include "common/wire/wire.h"

namespace mtier::wire {

/// Limits on a frame's message: of those that may hold a manifest or a listing, and of the rest.
inline constexpr size_t kMaxLargeFrameBytes = 2 * kMaxManifestBytes;
inline constexpr size_t kMaxFrameBytes = size_t{256} << 10;

void SendFrame(Wire& wire, std::string_view message, std::span<const std::byte> payload);
/// Throws Corrupted on a bad frame, or on one over `limit`.
std::string ReceiveFrame(Wire& wire, size_t limit);

/// `payload` follows the frame as it is.
template <typename Message>
void Send(Wire& wire, const Message& message, std::span<const std::byte> payload = {}) {
  SendFrame(wire, message.SerializeAsString(), payload);
}

template <typename Message>
Message Receive(Wire& wire, size_t limit = kMaxFrameBytes) {
  Message message;
  if (!message.ParseFromString(ReceiveFrame(wire, limit))) {
    throw Corrupted("a message could not be read");
  }
  return message;
}

}  // namespace mtier::wire
