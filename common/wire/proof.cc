#include "common/wire/proof.h"

#include <sodium/crypto_auth_hmacsha256.h>
#include <sodium/utils.h>

#include <initializer_list>

namespace mtier::wire {
namespace {

const unsigned char* Bytes(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

std::string Hmac(std::string_view key, std::initializer_list<std::string_view> parts) {
  crypto_auth_hmacsha256_state state;
  crypto_auth_hmacsha256_init(&state, Bytes(key), key.size());
  for (const std::string_view part : parts) {
    crypto_auth_hmacsha256_update(&state, Bytes(part), part.size());
  }
  std::string mac(crypto_auth_hmacsha256_BYTES, '\0');
  crypto_auth_hmacsha256_final(&state, reinterpret_cast<unsigned char*>(mac.data()));
  return mac;
}

}  // namespace

std::string HolderKey(std::string_view token, std::string_view holder_id) {
  return Hmac(token, {"holder", holder_id});
}

std::string Proof(std::string_view key, Prover prover, std::string_view agent_nonce,
                  std::string_view caller_nonce) {
  return Hmac(key, {prover == Prover::kCaller ? "caller" : "agent", agent_nonce, caller_nonce});
}

bool SameProof(std::string_view one, std::string_view other) {
  return one.size() == other.size() && sodium_memcmp(one.data(), other.data(), one.size()) == 0;
}

}  // namespace mtier::wire
