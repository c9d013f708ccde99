// TLS 1.3 with a pre-shared key and an X25519 exchange, so that a key which leaks later does not
// open recorded traffic. The library is GnuTLS, which is independent of a Python process's OpenSSL.
//
// A session only turns bytes into bytes, and never sees a socket. So destroying one sends nothing,
// and a forked child cannot speak in its parent's. A child may make sessions of its own.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/wire/tcp.h"

namespace mtier::wire {

/// The key and the settings with which a daemon or a client connects to an agent.
struct Security {
  /// The token for a daemon, and its HolderKey for a holder.
  std::string key;
  /// Whether TLS goes on after the welcome.
  bool encrypt = true;

  auto operator<=>(const Security&) const = default;
};

/// The name of a caller's key. A daemon's `holder_id` is empty.
std::string KeyName(std::string_view holder_id);

/// The key that a daemon gives to one of its clients, and that an agent can work out for itself.
std::string HolderKey(std::string_view token, std::string_view holder_id);

/// One end's state. One thread may use it at a time.
class TlsSession {
 public:
  static TlsSession OfCaller(const std::string& key_name, std::string_view key);
  static TlsSession OfAgent(std::string token);

  TlsSession(TlsSession&&) noexcept;
  TlsSession& operator=(TlsSession&&) noexcept;
  ~TlsSession();

  /// Takes the peer's handshake records, and returns those to answer with. A caller starts with
  /// none. Throws Failure: kPermission if the keys differ.
  std::string Handshake(std::string_view records);
  /// Whether the peer has proved the key.
  bool established() const;
  /// At an agent, once established: the name of the key that the caller proved.
  std::string key_name() const;

 private:
  friend class TlsWire;
  struct State;

  explicit TlsSession(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

/// An established session over TCP. A record that was changed on the way is Corrupted.
///
/// It reads no further than the record in which a part ends. So between messages, polling the
/// socket tells whether another has come, and the connection can go on without TLS.
class TlsWire final : public Wire {
 public:
  TlsWire(TlsSession session, TcpWire tcp) : session_(std::move(session)), tcp_(std::move(tcp)) {}

  void Send(std::initializer_list<std::span<const std::byte>> parts) override;
  void Receive(std::span<std::byte> part) override;
  bool Await(Deadline deadline) override;

 private:
  void Flush();
  void Fill(size_t plain_bytes_due);

  TlsSession session_;
  TcpWire tcp_;
  std::vector<std::byte> received_;
};

}  // namespace mtier::wire
