// The caller's side of the first exchange with an agent. All in the header, since the daemon and
// libmtier each have their own build of the messages.
#pragma once

#include "common/random.h"
#include "common/text.h"
#include "common/wire/frames.h"
#include "common/wire/proof.h"
#include "mtier/v1/agent.pb.h"

namespace mtier::wire {

/// Throws what the agent refused with, as a Failure that is not Broken.
inline void ThrowIfRefusal(const v1::AgentReply& reply) {
  if (!reply.has_refusal()) return;
  throw Failure(CodeFromWire(reply.refusal().code()), Printable(reply.refusal().message()));
}

/// `hello` lacks its version, nonce and proof. Throws Broken, or Failure if either side refuses.
inline v1::AgentWelcome Greet(Wire& wire, std::string_view key, v1::AgentHello hello) {
  const auto challenge = Receive<v1::Challenge>(wire);
  // Nothing else in another version's greeting need make sense.
  if (const uint32_t version = challenge.protocol_version();
      version != 0 && version != kAgentProtocolVersion) {
    Fail(Code::kUnsupported,
         "the agent speaks agent protocol version {}, and this node speaks version {}. Upgrade "
         "mtier on the {}",
         version, kAgentProtocolVersion, version < kAgentProtocolVersion ? "agent" : "node");
  }
  if (challenge.nonce().size() != kNonceBytes) throw Garbled("what answers is not an agent");
  hello.set_protocol_version(kAgentProtocolVersion);
  hello.set_nonce(RandomBytes(kNonceBytes));
  hello.set_proof(Proof(key, Prover::kCaller, challenge.nonce(), hello.nonce()));
  Send(wire, hello);
  auto reply = Receive<v1::AgentReply>(wire);
  ThrowIfRefusal(reply);
  if (!SameProof(reply.welcome().proof(),
                 Proof(key, Prover::kAgent, challenge.nonce(), hello.nonce()))) {
    Fail(Code::kPermission, "what answers does not know the token. Check the agent's address");
  }
  return std::move(*reply.mutable_welcome());
}

}  // namespace mtier::wire
