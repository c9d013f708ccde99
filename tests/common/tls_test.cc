#include "common/wire/tls.h"

#include <sys/wait.h>

#include <atomic>
#include <set>
#include <thread>

#include "tests/common/wire_support.h"

namespace mtier::test {
namespace {

using wire::TlsSession;

constexpr char kToken[] = "a token";

TlsSession NewDaemon(std::string_view token = kToken) {
  return TlsSession::OfCaller(wire::KeyName(""), token);
}

// Returns the name of the key that the agent saw proved.
std::string Meet(TlsSession caller, TlsSession agent = TlsSession::OfAgent(kToken)) {
  const std::string answer = agent.Handshake(caller.Handshake(""));
  EXPECT_FALSE(agent.established());
  EXPECT_EQ(agent.Handshake(caller.Handshake(answer)), "");
  return caller.established() && agent.established() ? agent.key_name() : "";
}

Code CodeOf(const auto& action) {
  try {
    action();
  } catch (const Failure& failure) {
    return failure.code();
  }
  return {};
}

TEST(Tls, AHoldersKeyProvesThatHolderAlone) {
  const std::string id(kHolderIdBytes, '\xab');
  const std::string key = wire::HolderKey(kToken, id);
  EXPECT_EQ(Meet(TlsSession::OfCaller(wire::KeyName(id), key)),
            "holder abababababababababababababababab");
  for (const std::string& other : {std::string(), std::string(kHolderIdBytes, 'x')}) {
    EXPECT_EQ(CodeOf([&] { Meet(TlsSession::OfCaller(wire::KeyName(other), key)); }),
              Code::kPermission);
  }
}

TEST(Tls, EveryByteOfTheLongestTokenCounts) {
  const std::string token(4096, 'k');
  EXPECT_EQ(Meet(NewDaemon(token), TlsSession::OfAgent(token)), "daemon");
  EXPECT_EQ(CodeOf([&] { Meet(NewDaemon(token.substr(1) + "x"), TlsSession::OfAgent(token)); }),
            Code::kPermission);
}

TEST(Tls, ACallerRefusesAnAnswerThatWasMadeForAnother) {
  const std::string answer =
      TlsSession::OfAgent("other").Handshake(NewDaemon("other").Handshake(""));
  TlsSession caller = NewDaemon();
  caller.Handshake("");
  EXPECT_EQ(CodeOf([&] { caller.Handshake(answer); }), Code::kPermission);
  EXPECT_FALSE(caller.established());
}

TEST(Tls, WhatFollowsAPartStaysInTheSocket) {
  for (const size_t size : {1, 16383, 16384, 16385, 32768, 147456, 1 << 20}) {
    const Wires wires("Tls");
    const Bytes secret = Noise(size);
    const Bytes plain = Noise(40'000, 2);
    const std::jthread sender([&] {
      wires.far->Send({secret});
      wire::TcpWire(wires.sockets.far.get(), kLongPatience).Send({plain});
    });
    Bytes first(secret.size());
    Bytes second(plain.size());
    wires.near->Receive(first);
    wire::TcpWire(wires.sockets.near.get(), kLongPatience).Receive(second);
    EXPECT_TRUE(first == secret && second == plain) << size;
  }
}

TEST(Tls, ARecordIsUnreadableAndCannotBeChangedOrRepeated) {
  for (const bool changed : {false, true}) {
    const Wires wires("Tls");
    const Bytes secret = Noise(100);
    wires.far->Send({secret});
    Bytes record(secret.size() + 22);  // with its header, type and tag
    wire::TcpWire(wires.sockets.near.get(), kLongPatience).Receive(record);
    EXPECT_TRUE(std::ranges::search(record, secret).empty());

    if (changed) record[50] ^= std::byte{1};
    wire::TcpWire(wires.sockets.far.get(), kLongPatience).Send({record, record});
    Bytes part(secret.size());
    if (!changed) wires.near->Receive(part);
    EXPECT_THROW(wires.near->Receive(part), wire::Corrupted);
    EXPECT_TRUE(part == (changed ? Bytes(secret.size()) : secret));
  }
}

TEST(Tls, ForkedChildrenDrawTheirOwnSecretsAndLeaveTheParentsSessionAlone) {
  Wires wires("Tls");
  const Sockets reports;
  const size_t hello_bytes = NewDaemon().Handshake("").size();
  std::atomic<bool> done = false;
  const std::jthread busy([&] {
    for (; !done; std::this_thread::sleep_for(std::chrono::microseconds(50))) Meet(NewDaemon());
  });
  std::set<std::string> hellos;
  constexpr size_t kChildren = 20;
  for (size_t count = 0; count < kChildren; ++count) {
    const pid_t child = fork();
    if (child == 0) {
      wires.near.reset();
      const std::string hello = NewDaemon().Handshake("");
      const bool told = write(reports.far.get(), hello.data(), hello.size()) > 0;
      _exit(told && Meet(NewDaemon()) == "daemon" ? 0 : 1);
    }
    std::string hello(hello_bytes, '\0');
    wire::TcpWire(reports.near.get(), kLongPatience)
        .Receive(std::as_writable_bytes(std::span(hello)));
    hellos.insert(hello);
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  done = true;
  EXPECT_EQ(hellos.size(), kChildren);

  const Bytes sent = Noise(100);
  Bytes part(sent.size());
  wires.near->Send({sent});
  wires.far->Receive(part);
  EXPECT_EQ(part, sent);
}

}  // namespace
}  // namespace mtier::test
