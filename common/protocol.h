// Constants of the protocol that the .proto files cannot express.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mtier {

/// The version of the protocol between a client and its node's daemon.
inline constexpr uint32_t kProtocolVersion = 1;
inline constexpr char kSideSocketSuffix[] = ".fd";
inline constexpr char kTokenHeader[] = "mtier-token";
inline constexpr char kSystemSocket[] = "/run/mtier/mtierd.sock";
/// Follows $XDG_RUNTIME_DIR.
inline constexpr char kUserSocketSuffix[] = "/mtier/mtierd.sock";

inline constexpr size_t kMaxPacketBytes = size_t{16} << 10;
inline constexpr size_t kMaxJobBytes = 256;
inline constexpr size_t kMaxCommandBytes = 1024;
inline constexpr size_t kMaxBankNameBytes = 64;
inline constexpr size_t kMaxShareNameBytes = 255;
inline constexpr size_t kMaxManifestBytes = size_t{32} << 20;
/// The most declarations, and the most version ids, in one DeclareRequest.
inline constexpr int kMaxDeclarations = 256;

/// The version of agent.proto. It is separate, so that agents can be upgraded separately.
inline constexpr uint32_t kAgentProtocolVersion = 2;
inline constexpr uint16_t kAgentPort = 18517;
inline constexpr size_t kHolderIdBytes = 16;
/// The most page ranges in one read or write at an agent.
inline constexpr size_t kMaxRanges = 1024;
inline constexpr uint32_t kMaxGraceMs = 3'600'000;

/// The largest bank, segment or block. Sums of a few such sizes cannot overflow.
inline constexpr uint64_t kMaxBytes = uint64_t{1} << 50;

}  // namespace mtier
