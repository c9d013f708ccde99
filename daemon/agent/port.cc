#include "daemon/agent/port.h"

#include <netinet/in.h>

#include <algorithm>
#include <cerrno>

#include "common/text.h"

namespace mtier::daemon::agent {
namespace {

// The port lies at the same place in both families.
in_port_t& PortOf(wire::Address& address) {
  return reinterpret_cast<sockaddr_in&>(address.storage).sin_port;
}

// Fills in the port if it was 0. Returns 0 or an errno value.
int Listen(const Fd& socket, wire::Address& address) {
  const int on = 1;
  // A restart must not wait for the last run's connections to die away.
  const bool done =
      socket && setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
      bind(socket.get(), address.get(), address.length) == 0 &&
      listen(socket.get(), SOMAXCONN) == 0 &&
      getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address.storage), &address.length) ==
          0;
  return done ? 0 : errno;
}

bool IsElsewhere(int error) { return error == EADDRNOTAVAIL || error == EAFNOSUPPORT; }

[[noreturn]] void Refuse(const Settings& settings, int error) {
  settings.listen.Reject(
      fmt::format("cannot listen on {}: {}. {}", Quote(settings.listen.Text()), ErrnoText(error),
                  error == EADDRINUSE ? "Stop what has that port, or give another"
                  : error == EACCES   ? "Give a port from 1024 up"
                                      : "Give one of this machine's addresses (see ip address)"));
}

}  // namespace

std::vector<Port> OpenPorts(const Settings& settings) {
  std::vector<wire::Address> addresses;
  try {
    addresses = wire::Resolve(settings.where);
  } catch (const Failure& failure) {
    settings.listen.Reject(fmt::format("{}. Give one of this machine's addresses", failure.what()));
  }
  std::vector<Port> ports;
  in_port_t number = htons(settings.where.port);
  for (wire::Address& address : addresses) {
    PortOf(address) = number;
    if (std::ranges::count(ports, address.Text(), &Port::address) > 0) continue;
    Fd listening(socket(address.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    const int error = Listen(listening, address);
    if (IsElsewhere(error)) continue;
    if (error != 0) Refuse(settings, error);
    number = PortOf(address);
    ports.push_back({std::move(listening), address.Text()});
  }
  if (ports.empty()) Refuse(settings, EADDRNOTAVAIL);
  return ports;
}

void CheckHost(Settings settings) {
  settings.where.port = 0;
  OpenPorts(settings);
}

}  // namespace mtier::daemon::agent
