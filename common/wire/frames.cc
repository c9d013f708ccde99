#include "common/wire/frames.h"

#include "common/checksums.h"

namespace mtier::wire {
namespace {

constexpr uint32_t kMagic = 0x3172746d;  // "mtr1"

// The length has a check of its own, or a damaged one would make the reader wait for a time-out.
struct [[gnu::packed]] Prefix {
  uint32_t magic;
  uint32_t length;
  uint32_t inverted_length;
  uint64_t hash;
};

}  // namespace

void SendFrame(Wire& wire, std::string_view message, std::span<const std::byte> payload) {
  const auto bytes = std::as_bytes(std::span(message));
  const auto length = static_cast<uint32_t>(message.size());
  const Prefix prefix = {kMagic, length, ~length, Hash(bytes)};
  wire.Send({std::as_bytes(std::span(&prefix, 1)), bytes, payload});
}

std::string ReceiveFrame(Wire& wire, size_t limit) {
  Prefix prefix{};
  wire.Receive(std::as_writable_bytes(std::span(&prefix, 1)));
  if (prefix.magic != kMagic || prefix.length != ~prefix.inverted_length) {
    throw Corrupted("what came is not one of mtier's frames");
  }
  if (prefix.length > limit) throw Corrupted(fmt::format("a frame is over {} bytes", limit));
  std::string message(prefix.length, '\0');
  const auto bytes = std::as_writable_bytes(std::span(message));
  if (!bytes.empty()) wire.Receive(bytes);
  if (Hash(bytes) != prefix.hash) throw Corrupted("a frame was damaged on the way");
  return message;
}

}  // namespace mtier::wire
