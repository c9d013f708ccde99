#include "daemon/agent/handshake_queue.h"

#include <sys/resource.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "common/wire/tcp.h"

namespace mtier::daemon::agent {
namespace {

constexpr std::chrono::seconds kHandshakeTime{5};
constexpr size_t kMaxFlightBytes = 4 << 10;
constexpr size_t kMaxPending = 1024;
// Pending connections may have this part of the descriptors, if that is fewer.
constexpr rlim_t kDescriptorsPart = 4;

// Never waits. Each attempt at a frame starts from its first byte, over what has come so far.
class NonBlockingWire final : public wire::Wire {
 public:
  struct Incomplete {};

  NonBlockingWire(int socket, std::string& received) : socket_(socket), received_(received) {}

  void Receive(std::span<std::byte> part) override {
    const size_t had = received_.size();
    const size_t needed = taken_ + part.size();
    if (had < needed) {
      const ssize_t got = recv(socket_, part.data(), needed - had, 0);
      if (got == 0 || (got < 0 && errno != EAGAIN)) throw wire::Broken("the connection ended");
      if (got > 0) received_.append(reinterpret_cast<const char*>(part.data()), got);
      if (received_.size() < needed) throw Incomplete();
    }
    std::memcpy(part.data(), received_.data() + taken_, part.size());
    taken_ = needed;
  }

  void Send(std::initializer_list<std::span<const std::byte>> parts) override {
    wire::TcpWire(socket_, wire::Timeout(0)).Send(parts);
  }

  bool Await(Deadline) override { return true; }

 private:
  int socket_;
  std::string& received_;
  size_t taken_ = 0;
};

// A new connection has room for a few small frames, so only one that has gone can fail.
void TrySend(const Fd& socket, const auto& message) {
  try {
    wire::TcpWire wire(socket.get(), wire::Timeout(0));
    wire::Send(wire, message);
  } catch (const wire::Broken&) {
    ShutDown(socket.get());
  }
}

void SendChallenge(const Fd& socket) {
  v1::Challenge challenge;
  challenge.set_protocol_version(kAgentProtocolVersion);
  TrySend(socket, challenge);
}

std::string PeerOf(const Fd& socket) {
  wire::Address peer{.length = sizeof peer.storage};
  getpeername(socket.get(), reinterpret_cast<sockaddr*>(&peer.storage), &peer.length);
  return peer.Text();
}

}  // namespace

void HandshakeQueue::Adopt(Fd socket) {
  MakeRoom();
  SendChallenge(socket);
  std::list<Pending> added(1);  // joins the queue once nothing can throw
  const auto pending = added.begin();
  const std::string address = PeerOf(socket);
  pending->connection = {std::move(socket), address};
  pending->host = address.substr(0, address.rfind(':'));
  pending->watch =
      loop_.OnReadable(pending->connection.socket.get(), [this, pending] { Read(pending); });
  pending->timer = loop_.After(kHandshakeTime, [this, pending] {
    Refuse(pending, {Code::kUnavailable,
                     fmt::format("the handshake did not end within {} s", kHandshakeTime.count())});
  });
  ++count_by_host_[pending->host];
  queue_.splice(queue_.end(), added);
}

void HandshakeQueue::Reject(const Fd& socket, const Failure& why) {
  log_.Warn(fmt::format("refused {}: {}", PeerOf(socket), why.what()));
  SendChallenge(socket);
  TrySend(socket, RefusalOf<v1::Handshake>(why));
}

void HandshakeQueue::Read(PendingRef pending) {
  IncomingConnection& connection = pending->connection;
  try {
    NonBlockingWire wire(connection.socket.get(), pending->received);
    const auto flight = wire::Receive<v1::Handshake>(wire, kMaxFlightBytes);
    pending->received.clear();
    const bool first = !connection.tls;
    if (first) connection.tls = wire::TlsSession::OfAgent(token_);
    v1::Handshake answer;
    answer.set_records(connection.tls->Handshake(flight.records()));
    if (first) return TrySend(connection.socket, answer);
    if (!connection.tls->established()) {
      Fail(Code::kInvalidArgument,
           "two flights did not end the handshake. See mtier/v1/agent.proto");
    }
    pending->watch.Reset();
    admit_(connection);
  } catch (const NonBlockingWire::Incomplete&) {
    return;
  } catch (const wire::Corrupted& corrupted) {
    // No refusal: a real client whose frame was damaged would take it as final.
    log_.Warn(fmt::format("dropped {}: {}", connection.address, corrupted.what()));
  } catch (const wire::Broken&) {
    return Drop(pending);  // something that only looks whether the port is open
  } catch (const Failure& failure) {
    return Refuse(pending, failure);
  }
  Drop(pending);
}

void HandshakeQueue::Refuse(PendingRef pending, const Failure& why) {
  log_.Warn(fmt::format("refused {}: {}", pending->connection.address, why.what()));
  TrySend(pending->connection.socket, RefusalOf<v1::Handshake>(why));
  Drop(pending);
}

void HandshakeQueue::Drop(PendingRef pending) {
  if (--count_by_host_[pending->host] == 0) count_by_host_.erase(pending->host);
  queue_.erase(pending);
}

void HandshakeQueue::MakeRoom() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  while (queue_.size() >= std::clamp<size_t>(files.rlim_cur / kDescriptorsPart, 1, kMaxPending)) {
    const auto most =
        std::ranges::max_element(count_by_host_, {}, [](auto& one) { return one.second; });
    Refuse(std::ranges::find(queue_, most->first, &Pending::host),
           {Code::kUnavailable, "too many connections are greeting the agent. Try again"});
  }
}

}  // namespace mtier::daemon::agent
