// A client's packets, each after a byte with its length, to the real side server and service.
#include <sys/socket.h>

#include <array>

#include "common/unix_socket.h"
#include "daemon/service/side_server.h"
#include "tests/fuzz/target.h"

namespace mtier::fuzz {

void Parse(std::string_view input) {
  static const daemon::Config kConfig =
      daemon::LoadConfig({.config = "/dev/null", .banks = {"kind=host,size=4MiB,reserve=0"}});
  static daemon::DescriptorStore store(false);
  static daemon::Service service(daemon::Catalog::Open(kConfig), store);
  daemon::EventLoop loop;
  daemon::SideServer server(loop, service, "boot", true);

  std::array<int, 2> ends{};
  Require(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends.data()) == 0, "socketpair");
  const Fd client(ends[0]);
  server.Adopt(Fd(ends[1]));
  for (int sent = 0; sent < 16 && !input.empty(); ++sent) {
    const size_t length = TakeByte(input);
    // The longest has all the rest.
    const std::string_view packet = input.substr(0, length == 255 ? input.size() : length);
    send(client.get(), packet.data(), packet.size(), 0);
    input.remove_prefix(packet.size());
  }
  shutdown(client.get(), SHUT_WR);

  const auto replies = loop.OnReadable(client.get(), [&] {
    const Packet packet = ReceivePacket(client.get(), false);
    if (packet.state == Packet::State::kClosed) loop.Stop();
    Require(v1::DaemonPacket().ParseFromString(packet.bytes), "an answer can be read");
  });
  loop.Run();
  Require(service.admin.CountClients() == 0, "a client that hangs up is gone");
}

}  // namespace mtier::fuzz
