#include "daemon/agent/lobby.h"

#include <sys/resource.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "common/wire/tcp.h"

namespace mtier::daemon::agent {
namespace {

constexpr std::chrono::seconds kGreetingTime{5};
constexpr size_t kMaxFlightBytes = 4 << 10;
constexpr size_t kMaxGuests = 1024;
// Guests may have this part of the descriptors, if that is fewer.
constexpr rlim_t kGuestsPart = 4;

// Never waits. Each attempt at a frame starts from its first byte, over what has come so far.
class HastyWire final : public wire::Wire {
 public:
  struct Incomplete {};

  HastyWire(int socket, std::string& received) : socket_(socket), received_(received) {}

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
    wire::TcpWire(socket_, wire::Patience(0)).Send(parts);
  }

  bool Await(Deadline) override { return true; }

 private:
  int socket_;
  std::string& received_;
  size_t taken_ = 0;
};

// A new connection has room for a few small frames, so only one that has gone can fail.
void Tell(const Fd& socket, const auto& message) {
  try {
    wire::TcpWire wire(socket.get(), wire::Patience(0));
    wire::Send(wire, message);
  } catch (const wire::Broken&) {
    Cut(socket.get());
  }
}

void Challenge(const Fd& socket) {
  v1::Challenge challenge;
  challenge.set_protocol_version(kAgentProtocolVersion);
  Tell(socket, challenge);
}

std::string PeerOf(const Fd& socket) {
  wire::Address peer{.length = sizeof peer.storage};
  getpeername(socket.get(), reinterpret_cast<sockaddr*>(&peer.storage), &peer.length);
  return peer.Text();
}

Fd NewTimer() {
  Fd timer(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
  if (!timer) FailErrno(errno, "create a timer");
  return timer;
}

}  // namespace

Lobby::Lobby(EventLoop& loop, std::string token, std::function<void(Caller&)> admit)
    : loop_(loop),
      token_(std::move(token)),
      admit_(std::move(admit)),
      timer_(NewTimer()),
      timer_watch_(loop, timer_.get(), [this] { DropLate(); }) {}

void Lobby::Adopt(Fd socket) {
  MakeRoom();
  Challenge(socket);
  const auto guest = guests_.emplace(guests_.end());
  guest->caller.address = PeerOf(socket);
  guest->caller.socket = std::move(socket);
  guest->host = guest->caller.address.substr(0, guest->caller.address.rfind(':'));
  guest->deadline = Clock::now() + kGreetingTime;
  ++crowds_[guest->host];
  if (guests_.size() == 1) SetTimer();
  guest->watch.emplace(loop_, guest->caller.socket.get(), [this, guest] { Hear(guest); });
}

void Lobby::TurnAway(const Fd& socket, const Failure& why) {
  log_.Warn(fmt::format("refused {}: {}", PeerOf(socket), why.what()));
  Challenge(socket);
  Tell(socket, Refusing<v1::Handshake>(why));
}

void Lobby::Hear(GuestRef guest) {
  Caller& caller = guest->caller;
  try {
    HastyWire wire(caller.socket.get(), guest->received);
    const auto flight = wire::Receive<v1::Handshake>(wire, kMaxFlightBytes);
    guest->received.clear();
    const bool first = !caller.tls;
    if (first) caller.tls = wire::TlsSession::OfAgent(token_);
    v1::Handshake answer;
    answer.set_records(caller.tls->Handshake(flight.records()));
    if (first) return Tell(caller.socket, answer);
    if (!caller.tls->established()) {
      Fail(Code::kInvalidArgument,
           "two flights did not end the handshake. See mtier/v1/agent.proto");
    }
    guest->watch.reset();
    admit_(caller);
  } catch (const HastyWire::Incomplete&) {
    return;
  } catch (const wire::Garbled& garbled) {
    // No refusal, which a real caller whose frame was damaged would take as final.
    log_.Warn(fmt::format("dropped {}: {}", caller.address, garbled.what()));
  } catch (const wire::Broken&) {
    return Drop(guest);  // something that only looks whether the port is open
  } catch (const Failure& failure) {
    Refuse(caller, failure);
  }
  Drop(guest);
}

void Lobby::Refuse(const Caller& caller, const Failure& why) {
  log_.Warn(fmt::format("refused {}: {}", caller.address, why.what()));
  Tell(caller.socket, Refusing<v1::Handshake>(why));
}

void Lobby::MakeRoom() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  while (guests_.size() >= std::clamp<size_t>(files.rlim_cur / kGuestsPart, 1, kMaxGuests)) {
    const auto crowd = std::ranges::max_element(crowds_, {}, [](auto& one) { return one.second; });
    const auto oldest = std::ranges::find(guests_, crowd->first, &Guest::host);
    Refuse(oldest->caller,
           Failure(Code::kUnavailable, "too many connections are greeting the agent. Try again"));
    Drop(oldest);
  }
}

void Lobby::Drop(GuestRef guest) {
  if (--crowds_[guest->host] == 0) crowds_.erase(guest->host);
  guests_.erase(guest);
}

void Lobby::DropLate() {
  while (!guests_.empty() && guests_.front().deadline <= Clock::now()) {
    Refuse(guests_.front().caller,
           Failure(Code::kUnavailable,
                   fmt::format("the handshake did not end within {} s", kGreetingTime.count())));
    Drop(guests_.begin());
  }
  SetTimer();
}

// Setting it also clears a ring.
void Lobby::SetTimer() {
  itimerspec when{};
  if (!guests_.empty()) {
    const long milliseconds = std::max(1, MillisecondsUntil(guests_.front().deadline));
    when.it_value = {milliseconds / 1000, milliseconds % 1000 * 1'000'000};
  }
  timerfd_settime(timer_.get(), 0, &when, nullptr);
}

}  // namespace mtier::daemon::agent
