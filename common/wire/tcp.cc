#include "common/wire/tcp.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <memory>

#include "common/protocol.h"
#include "common/text.h"
#include "common/unix_socket.h"

namespace mtier::wire {
namespace {

constexpr size_t kMaxHostBytes = 253;
// In pieces of this size, a large part moves a third faster on loopback than in one call.
constexpr size_t kMaxCallBytes = size_t{256} << 10;

void SetOption(int socket, int level, int name, int value) {
  setsockopt(socket, level, name, &value, sizeof value);
}

[[noreturn]] void FailSilent(Timeout timeout) {
  throw Broken(fmt::format("no answer for {:.1f} s", static_cast<double>(timeout.count()) / 1e3));
}

bool IsNameCharacter(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '-' ||
         c == '.' || c == '_';
}

bool IsName(std::string_view text) {
  return !text.empty() && text.size() <= kMaxHostBytes &&
         std::ranges::all_of(text, IsNameCharacter);
}

// With or without an interface, as in fe80::1%eth0.
bool IsIpv6(std::string_view text) {
  const size_t percent = text.find('%');
  in6_addr address{};
  return text.find('\0') == std::string_view::npos &&
         inet_pton(AF_INET6, std::string(text.substr(0, percent)).c_str(), &address) == 1 &&
         (percent == std::string_view::npos || IsName(text.substr(percent + 1)));
}

}  // namespace

HostPort HostPort::Parse(std::string_view text, uint16_t default_port) {
  const auto refuse = [text] {
    Fail(Code::kInvalidArgument,
         "{} is not an address. Write HOST or HOST:PORT, such as dpu0:{} or [2001:db8::1]:{}",
         Quote(text), kAgentPort, kAgentPort);
  };
  std::string_view host = Trim(text);
  HostPort parsed{.port = default_port};
  const size_t colon = host.rfind(':');
  if (colon != std::string_view::npos && colon > 0 &&
      (host.find(':') == colon || host[colon - 1] == ']')) {
    const std::string_view digits = Trim(host.substr(colon + 1));
    const char* end = digits.data() + digits.size();
    const auto [stop, error] = std::from_chars(digits.data(), end, parsed.port);
    if (error != std::errc() || stop != end) refuse();
    host = Trim(host.substr(0, colon));
  }
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (!IsName(host) && !IsIpv6(host)) refuse();
  parsed.host = host;
  return parsed;
}

std::string HostPort::Text() const {
  const bool bracket = host.find(':') != std::string::npos;
  return fmt::format("{}:{}", bracket ? "[" + host + "]" : host, port);
}

std::string Address::Text() const {
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(get(), length, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  // The port lies at the same place in both families.
  return HostPort{host.data(), ntohs(reinterpret_cast<const sockaddr_in&>(storage).sin_port)}
      .Text();
}

std::vector<Address> Resolve(const HostPort& where) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error =
          getaddrinfo(where.host.c_str(), std::to_string(where.port).c_str(), &hints, &first)) {
    throw Broken(fmt::format("cannot look up {}: {}", Quote(where.host), gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::vector<Address> addresses;
  for (const addrinfo* found = first; found != nullptr; found = found->ai_next) {
    Address& address = addresses.emplace_back();
    std::memcpy(&address.storage, found->ai_addr, found->ai_addrlen);
    address.length = found->ai_addrlen;
  }
  return addresses;
}

Fd NewSocket(const Address& address) {
  Fd made(socket(address.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!made) FailErrno(errno, "open a TCP socket");
  return made;
}

void Connect(int socket, const Address& address, Timeout timeout) {
  int error = connect(socket, address.get(), address.length) == 0 ? 0 : errno;
  if (error == EINPROGRESS || error == EINTR) {
    if (!AwaitFd(socket, POLLOUT, Clock::now() + timeout)) FailSilent(timeout);
    socklen_t size = sizeof error;
    getsockopt(socket, SOL_SOCKET, SO_ERROR, &error, &size);
  }
  if (error != 0) throw Broken(ErrnoText(error));
}

void KeepAlive(int socket, Timeout timeout) {
  const auto seconds = static_cast<int>(std::chrono::ceil<std::chrono::seconds>(timeout).count());
  SetOption(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  SetOption(socket, IPPROTO_TCP, TCP_KEEPIDLE, seconds);
  SetOption(socket, IPPROTO_TCP, TCP_KEEPINTVL, 1);
  SetOption(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(2 * timeout.count()));
}

TcpWire::TcpWire(int socket, Timeout timeout) : socket_(socket), timeout_(timeout) {
  SetOption(socket, IPPROTO_TCP, TCP_NODELAY, 1);
}

void TcpWire::Send(std::initializer_list<std::span<const std::byte>> parts) {
  std::vector<std::span<const std::byte>> left(parts);
  std::vector<iovec> vectors;
  while (true) {
    vectors.clear();
    for (const auto part : left) {
      const size_t size = std::min(part.size(), kMaxCallBytes);
      if (size > 0) vectors.push_back({const_cast<std::byte*>(part.data()), size});
      if (size < part.size()) break;
    }
    if (vectors.empty()) return;
    const msghdr message{.msg_iov = vectors.data(), .msg_iovlen = vectors.size()};
    const ssize_t result = sendmsg(socket_, &message, MSG_NOSIGNAL);
    if (result < 0) Pause(errno, POLLOUT);
    size_t sent = std::max<ssize_t>(result, 0);
    for (auto& part : left) {
      const size_t step = std::min(sent, part.size());
      part = part.subspan(step);
      sent -= step;
    }
  }
}

void TcpWire::Receive(std::span<std::byte> part) {
  while (!part.empty()) {
    const ssize_t got = recv(socket_, part.data(), std::min(part.size(), kMaxCallBytes), 0);
    if (got == 0) throw Broken("the connection was closed");
    if (got < 0) Pause(errno, POLLIN);
    if (got > 0) part = part.subspan(got);
  }
}

bool TcpWire::Await(Deadline deadline) { return AwaitFd(socket_, POLLIN, deadline); }

void TcpWire::Pause(int error, short events) const {
  if (error == EINTR) return;
  if (error != EAGAIN) throw Broken(ErrnoText(error));
  if (!AwaitFd(socket_, events, Clock::now() + timeout_)) FailSilent(timeout_);
}

}  // namespace mtier::wire
