// Usage: wire_peer Tcp|Tls|Ucx send|receive|exit, with a connected socket as standard input.
// Moves parts until the wire breaks. With "exit", it returns from main while a thread receives.
#include "tests/common/wire_peer.h"

#include <unistd.h>

#include <cstdio>
#include <semaphore>
#include <thread>
#include <vector>

namespace mtier::test {
namespace {

std::counting_semaphore<> moved(0);

PeerStatus Stream(std::string_view transport, bool send) {
  try {
    const auto wire = OpenWire(transport, STDIN_FILENO, kLongPatience);
    std::vector<std::byte> part(kStreamPartBytes, std::byte{1});
    for (;; moved.release()) send ? wire->Send({part}) : wire->Receive(part);
  } catch (const wire::Broken&) {
    return kPeerBroken;
  } catch (const Failure& failure) {
    std::puts(failure.what());
    return kPeerRefused;
  }
}

}  // namespace
}  // namespace mtier::test

int main(int count, char** arguments) {
  using namespace mtier::test;
  if (count != 3) return 2;
  const std::string_view action = arguments[2];
  if (action != "exit") return Stream(arguments[1], action == "send");
  std::thread(Stream, arguments[1], false).detach();
  moved.acquire();
  return kPeerDone;
}
