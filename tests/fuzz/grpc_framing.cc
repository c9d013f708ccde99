// What a daemon sends, as HTTP/2, to libmtier's channel during two calls.
#include <sys/socket.h>

#include <array>

#include "client/connection/channel.h"
#include "common/text.h"
#include "tests/fuzz/target.h"

namespace mtier::fuzz {

void Parse(std::string_view input) {
  std::array<int, 2> ends{};
  Require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0, "socketpair");
  const Fd daemon(ends[0]);
  send(daemon.get(), input.data(), input.size(), 0);
  shutdown(daemon.get(), SHUT_WR);
  client::PrivateFd own([&] { return Fd{ends[1]}; });
  client::Channel channel(std::move(own));
  for (int call = 0; call < 2; ++call) {
    const auto reply = channel.Call("Lease", "token", "request", Clock::now());
    Require(
        reply.status == 0 ? reply.text.size() < input.size() : reply.text == ValidUtf8(reply.text),
        "a reply is a part of what came, or text");
  }
}

}  // namespace mtier::fuzz
