// What wire.h promises, whatever carries it.
#include <csignal>
#include <future>

#include "tests/common/wire_support.h"

namespace mtier::test {
namespace {

using std::chrono::milliseconds;

constexpr wire::Timeout kShortPatience(200);

class WireContract : public testing::TestWithParam<const char*> {};

template <typename Action>
auto Meanwhile(Action action) {
  return std::async(std::launch::async, std::move(action));
}

// Until the wire breaks. `then` is called once the stream is in full flow.
template <typename Action>
void Stream(wire::Wire& wire, bool send, Bytes& part, const Action& then) {
  for (int count = 1;; ++count) {
    send ? wire.Send({part}) : wire.Receive(part);
    if (count == 2) then();
  }
}

const char* Opposite(bool send) { return send ? "receive" : "send"; }

TEST_P(WireContract, PartsOfEverySizeGoAndComeBack) {
  const Wires wires(GetParam());
  for (const size_t size :
       {1, 20, 4096, 8191, 8192, 8193, 65536, 262143, 262144, 262145, (5 << 20) + 3}) {
    auto echo = Meanwhile([&] {
      Bytes part(size);
      wires.far->Receive(part);
      wires.far->Send({part});
    });
    const Bytes sent = Noise(size, size);
    Bytes back(size);
    wires.near->Send({sent});
    wires.near->Receive(back);
    echo.get();
    EXPECT_TRUE(back == sent) << size;
  }
}

TEST_P(WireContract, PartsKeepTheirOrderAndEmptyOnesAreLeftOut) {
  const Wires wires(GetParam());
  const std::vector<Bytes> sent = {Noise(20, 1), Noise(1 << 20, 2), Noise(7, 3), Noise(300'000, 4)};
  auto sender = Meanwhile([&] {
    wires.far->Send({{}});
    wires.far->Send({sent[0], {}, sent[1], sent[2], sent[3], {}});
  });
  for (const Bytes& expected : sent) {
    Bytes part(expected.size());
    wires.near->Receive(part);
    EXPECT_TRUE(part == expected);
  }
  sender.get();
}

TEST_P(WireContract, APartThatWasSentArrivesWithNoMoreCalls) {
  const Wires wires(GetParam());
  const int small = 32 << 10;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {  // UCX's too
    const int fd = std::stoi(entry.path().filename());
    if (fd <= STDERR_FILENO) continue;
    setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &small, sizeof small);
  }
  const Bytes sent = Noise(500'000);
  for (int round = 0; round < 5; ++round) {
    auto sender = Meanwhile([&] { wires.far->Send({sent}); });
    Bytes part(sent.size());
    wires.near->Receive(part);
    sender.get();
    EXPECT_TRUE(part == sent);
  }
}

TEST_P(WireContract, AwaitOutlastsThePatienceAndTakesNothing) {
  const Wires wires(GetParam(), kShortPatience);
  EXPECT_FALSE(wires.near->Await(Clock::now() - milliseconds(1)));
  const Deadline deadline = Clock::now() + 2 * kShortPatience;
  EXPECT_FALSE(wires.near->Await(deadline));
  EXPECT_GE(Clock::now(), deadline);

  const Bytes sent = Noise(20);
  auto sender = Meanwhile([&] { wires.far->Send({sent}); });
  EXPECT_TRUE(wires.near->Await(Deadline::max()));
  EXPECT_TRUE(wires.near->Await(Clock::now()));
  Bytes part(sent.size());
  wires.near->Receive(part);
  EXPECT_EQ(part, sent);
  sender.get();
}

TEST_P(WireContract, AnIdleWireSleeps) {
  const Wires wires(GetParam());
  auto other = Meanwhile([&] { return wires.far->Await(Clock::now() + milliseconds(500)); });
  const std::clock_t before = std::clock();
  EXPECT_FALSE(wires.near->Await(Clock::now() + milliseconds(500)));
  EXPECT_FALSE(other.get());
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 10);  // of CPU time, which load does not add to
}

TEST_P(WireContract, APeerThatNeverAnswersBreaksIt) {
  Bytes part(kStreamPartBytes);
  for (const bool send : {false, true}) {
    const Wires wires(GetParam(), kShortPatience);
    EXPECT_TRUE(Breaks([&] { Stream(*wires.near, send, part, [] {}); }, "no answer for 0.2 s"));
  }
}

TEST_P(WireContract, NothingTouchesABufferOnceItsCallHasThrown) {
  for (const bool send : {false, true}) {
    Peer peer(GetParam(), Opposite(send));
    const auto wire = OpenWire(GetParam(), peer.socket(), 2 * kShortPatience);
    Bytes part(kStreamPartBytes);
    EXPECT_TRUE(
        Breaks([&] { Stream(*wire, send, part, [&] { peer.Signal(SIGSTOP); }); }, "no answer"));

    const Bytes mine(part.size(), std::byte{0x5a});
    part = mine;
    peer.Signal(SIGCONT);
    shutdown(peer.socket(), SHUT_WR);
    Bytes other(kStreamPartBytes);
    if (send) {
      EXPECT_TRUE(Breaks([&] { wire->Receive(other); }));
    } else {
      // What is still on its way must not land in `part`.
      EXPECT_TRUE(Breaks([&] { Stream(*wire, false, other, [&] { peer.Signal(SIGKILL); }); }));
    }
    EXPECT_TRUE(part == mine);
  }
}

TEST_P(WireContract, AKilledPeerBreaksIt) {
  for (const bool send : {false, true}) {
    const Peer peer(GetParam(), Opposite(send));
    const auto wire = OpenWire(GetParam(), peer.socket(), kLongPatience);
    Bytes part(kStreamPartBytes);
    const auto broke = Breaks([&] { Stream(*wire, send, part, [&] { peer.Signal(SIGKILL); }); });
    EXPECT_TRUE(broke);
    EXPECT_EQ(std::string(broke.message()).find("no answer"), std::string::npos);
    EXPECT_TRUE(Breaks([&] { wire->Receive(part); }));
  }
}

TEST_P(WireContract, APeerThatIsLeftEndsQuietly) {
  for (const bool send : {false, true}) {
    Peer peer(GetParam(), Opposite(send));
    auto wire = OpenWire(GetParam(), peer.socket(), kLongPatience);
    Bytes part(kStreamPartBytes);
    send ? wire->Send({part}) : wire->Receive(part);
    wire.reset();
    peer.Leave();
    EXPECT_EQ(peer.Wait(), kPeerBroken);
    EXPECT_EQ(peer.Output(), "");
  }
}

TEST_P(WireContract, AProcessMayExitWhileAThreadUsesIt) {
  for (int round = 0; round < 5; ++round) {
    Peer peer(GetParam(), "exit");
    const auto wire = OpenWire(GetParam(), peer.socket(), kLongPatience);
    Bytes part(kStreamPartBytes);
    EXPECT_TRUE(Breaks([&] { Stream(*wire, true, part, [] {}); }));
    EXPECT_EQ(peer.Wait(), kPeerDone);
    EXPECT_EQ(peer.Output(), "");
  }
}

TEST_P(WireContract, ShutdownOnEitherSideEndsAWait) {
  Bytes part(kStreamPartBytes);
  for (const bool own : {false, true}) {
    const Wires wires(GetParam());
    auto waiter = Meanwhile([&] {
      EXPECT_TRUE(wires.near->Await(Deadline::max()));
      EXPECT_TRUE(Breaks([&] { wires.near->Receive(part); }, "closed"));
    });
    shutdown((own ? wires.sockets.near : wires.sockets.far).get(), SHUT_RDWR);
    waiter.get();
  }
}

TEST_P(WireContract, ShutdownFromAnotherThreadEndsAStream) {
  for (const bool send : {false, true}) {
    const Peer peer(GetParam(), Opposite(send));
    const auto wire = OpenWire(GetParam(), peer.socket(), kLongPatience);
    Bytes part(kStreamPartBytes);
    std::future<int> other;
    const auto end = [&] { other = Meanwhile([&] { return shutdown(peer.socket(), SHUT_RDWR); }); };
    EXPECT_TRUE(Breaks([&] { Stream(*wire, send, part, end); }));
    EXPECT_EQ(other.get(), 0);
  }
}

TEST_P(WireContract, WhatWasSentBeforeTheEndStillArrives) {
  Wires wires(GetParam());
  const Bytes sent = Noise(100);
  Bytes part(sent.size());
  auto answer = Meanwhile([&] {
    Bytes question(sent.size());
    wires.far->Receive(question);
    wires.far->Send({question});
    wires.far.reset();
    wires.sockets.far.Reset();
  });
  wires.near->Send({sent});
  wires.near->Await(Deadline::max());
  answer.get();
  wires.near->Receive(part);
  EXPECT_EQ(part, sent);
  EXPECT_TRUE(Breaks([&] { wires.near->Receive(part); }, "closed"));
}

TEST_P(WireContract, BrokenWiresLeaveNoDescriptors) {
  const auto use = [] {
    const Wires wires(GetParam(), wire::Timeout(1));
    Bytes part(1 << 20);
    EXPECT_TRUE(Breaks([&] { wires.near->Receive(part); }));
  };
  use();
  const auto before = OpenDescriptors();
  for (int round = 0; round < 5; ++round) use();
  EXPECT_EQ(OpenDescriptors(), before);
}

#ifdef MTIER_HAS_UCX
constexpr const char* kTransports[] = {"Tcp", "Tls", "Ucx"};
#else
constexpr const char* kTransports[] = {"Tcp", "Tls"};
#endif

INSTANTIATE_TEST_SUITE_P(, WireContract, testing::ValuesIn(kTransports),
                         [](const auto& transport) { return transport.param; });

}  // namespace
}  // namespace mtier::test
