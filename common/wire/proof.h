// Showing that one knows a key, without sending it. This uses libsodium's HMAC since, unlike
// OpenSSL's, it has no global state to be caught in a fork or torn down at exit.
#pragma once

#include <string>
#include <string_view>

namespace mtier::wire {

inline constexpr size_t kNonceBytes = 32;

/// The key that a daemon gives to one of its clients, and that an agent can work out for itself.
std::string HolderKey(std::string_view token, std::string_view holder_id);

enum class Prover { kCaller, kAgent };

/// Each nonce has kNonceBytes.
std::string Proof(std::string_view key, Prover prover, std::string_view agent_nonce,
                  std::string_view caller_nonce);

/// In a time that does not tell where they differ.
bool SameProof(std::string_view one, std::string_view other);

}  // namespace mtier::wire
