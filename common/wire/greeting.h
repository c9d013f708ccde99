// The caller's side of the first exchange with an agent. All in the header, since the daemon and
// libmtier each have their own build of the messages.
#pragma once

#include "common/text.h"
#include "common/wire/frames.h"
#include "common/wire/tls.h"
#include "mtier/v1/agent.pb.h"

namespace mtier::wire {

/// Throws what the agent refused with, as a Failure that is not Broken.
inline void ThrowIfRefusal(const auto& reply) {
  if (!reply.has_refusal()) return;
  throw Failure(CodeFromWire(reply.refusal().code()), Printable(reply.refusal().message()));
}

inline void RequireSameVersion(const v1::Challenge& challenge) {
  const uint32_t version = challenge.protocol_version();
  if (version == 0) throw Corrupted("what answers is not an agent");
  if (version == kAgentProtocolVersion) return;
  Fail(Code::kUnsupported,
       "the agent speaks agent protocol version {}, and this node speaks version {}. Upgrade "
       "mtier on the {}",
       version, kAgentProtocolVersion, version < kAgentProtocolVersion ? "agent" : "node");
}

/// The caller's whole handshake. Returns the session, established.
inline TlsSession ShakeHands(Wire& wire, TlsSession session) {
  for (std::string records = session.Handshake({}); !records.empty();) {
    v1::Handshake message;
    message.set_records(std::move(records));
    Send(wire, message);
    message = Receive<v1::Handshake>(wire);
    ThrowIfRefusal(message);
    if (session.established()) return session;
    records = session.Handshake(message.records());
  }
  throw Corrupted("what answers is not an agent");
}

struct Greeted {
  v1::AgentWelcome welcome;
  /// What the connection goes on over.
  std::unique_ptr<Wire> wire;
};

/// `hello` lacks its version and in_clear. Throws Broken, or Failure if either side refuses.
inline Greeted Greet(TcpWire tcp, const Security& security, v1::AgentHello hello) {
  RequireSameVersion(Receive<v1::Challenge>(tcp));
  std::unique_ptr<Wire> wire = std::make_unique<TlsWire>(
      ShakeHands(tcp, TlsSession::OfCaller(KeyName(hello.holder_id()), security.key)), tcp);
  hello.set_protocol_version(kAgentProtocolVersion);
  hello.set_in_clear(!security.encrypt);
  Send(*wire, hello);
  auto reply = Receive<v1::AgentReply>(*wire);
  ThrowIfRefusal(reply);
  if (!security.encrypt) wire = std::make_unique<TcpWire>(tcp);
  return {std::move(*reply.mutable_welcome()), std::move(wire)};
}

}  // namespace mtier::wire
