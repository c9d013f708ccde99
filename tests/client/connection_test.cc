// A daemon that is absent, stopped, restarted or short of room.
#include <poll.h>

#include <fstream>
#include <random>

#include "common/protocol.h"
#include "common/unix_socket.h"
#include "mtier/v1/side.pb.h"
#include "tests/client/support.h"

namespace mtier::test {
namespace {

// Long enough for a running daemon on a loaded machine.
constexpr auto kShortTimeout = 1s;

std::string NextPacket(const Fd& socket) {
  EXPECT_TRUE(AwaitFd(socket.get(), POLLIN, Clock::now() + kPatience));
  return ReceivePacket(socket.get(), false).bytes;
}

TEST(Connection, NoDaemonIsNamedWithTheRemedy) {
  const TempDirectory directory;
  const std::string path = directory.path() / "none.sock";
  EXPECT_TRUE(Gives([&] { Client{path}; }, MTIER_UNAVAILABLE, "none.sock"));
  EXPECT_TRUE(Gives([&] { Client{path}; }, MTIER_UNAVAILABLE, "mtierctl run"));
  EXPECT_TRUE(Gives([&] { Client{std::string()}; }, MTIER_INVALID_ARGUMENT));
}

TEST(Connection, ADaemonOfAnotherProtocolVersionSaysSo) {
  // A relay makes the real daemon see a client of the next version.
  const Daemon daemon;
  const std::string relay = daemon.socket() + ".relay";
  const Fd listener(socket(AF_UNIX, SOCK_SEQPACKET, 0));
  const Fd onward(socket(AF_UNIX, SOCK_SEQPACKET, 0));
  ASSERT_EQ(UnixAddress(relay + kSideSocketSuffix).Bind(listener.get()), 0);
  ASSERT_EQ(listen(listener.get(), 1), 0);
  ASSERT_EQ(UnixAddress(daemon.socket() + kSideSocketSuffix).Connect(onward.get()), 0);
  const auto client = InBackground(
      [&] { EXPECT_TRUE(Gives([&] { Client{relay}; }, MTIER_UNSUPPORTED, "matching versions")); });
  const Fd accepted(accept(listener.get(), nullptr, nullptr));
  v1::ClientPacket packet;
  ASSERT_TRUE(packet.ParseFromString(NextPacket(accepted)));
  packet.mutable_hello()->set_protocol_version(packet.hello().protocol_version() + 1);
  EXPECT_EQ(SendPacket(onward.get(), packet.SerializeAsString()), 0);
  EXPECT_EQ(SendPacket(accepted.get(), NextPacket(onward)), 0);
  client.wait();
}

TEST(Connection, AStoppedDaemonTimesOutAndLeaksNoLease) {
  const Daemon daemon;
  Client client = daemon.Connect(kShortTimeout);
  const Block kept = Stored(client, 100, 1);
  daemon.Pause();
  EXPECT_TRUE(Gives([&] { daemon.Connect(50ms); }, MTIER_TIMEOUT));
  EXPECT_TRUE(Gives([&] { client.Allocate(32 * kMiB); }, MTIER_TIMEOUT, "MTIER_TIMEOUT"));
  EXPECT_TRUE(Holds(Stored(client, 100, 2), 2));
  daemon.Resume();
  const uint64_t held = client.Usage().leased_bytes;
  EXPECT_TRUE(Holds(Stored(client, 64 * kMiB - held, 3), 3));
  client.Trim();
  EXPECT_TRUE(Eventually([&] { return daemon.LeasedBytes() == held; }));
  EXPECT_TRUE(Holds(kept, 1));
}

TEST(Connection, WhatWasTrimmedWhileTheDaemonWasStoppedGoesToTheNextWhoAsks) {
  const Daemon daemon;
  Client client = daemon.Connect(kShortTimeout);
  std::vector<Block> blocks(4);
  for (Block& block : blocks) block = client.Allocate(16 * kMiB);
  blocks.clear();
  daemon.Pause();
  client.Trim();
  EXPECT_EQ(client.Usage().leased_bytes, 0U);
  daemon.Resume();
  EXPECT_EQ(daemon.Connect().Allocate(64 * kMiB).bank_id(), 0U);
}

TEST(Connection, DisconnectingDoesNotWaitForAStoppedDaemon) {
  const Daemon daemon;
  std::optional<Client> client = daemon.Connect(1h);
  client->Reserve(kMiB);
  daemon.Pause();
  const auto leaving = InBackground([&] { client.reset(); });
  EXPECT_EQ(leaving.wait_for(kPatience), std::future_status::ready);
  daemon.Resume();
  EXPECT_TRUE(Eventually([&] { return daemon.LeasedBytes() == 0; }));
}

TEST(Connection, FreeingDoesNotWaitForAStoppedDaemon) {
  const Daemon daemon;
  Client client = daemon.Connect(1h);
  client.SetLimit(MTIER_CACHE_LIMIT, 0);
  client.Publish("s", client.AllocateForShare(kMiB), {});
  std::optional<Share> share = client.Attach("s");
  Block block = client.Allocate(60 * kMiB);
  daemon.Pause();
  const auto freeing = InBackground([&] {
    share.reset();
    block.Free();
    EXPECT_EQ(client.Usage().leased_bytes, 0U);
  });
  EXPECT_EQ(freeing.wait_for(kPatience), std::future_status::ready);
  daemon.Resume();
  // The client's next call comes after its releases.
  EXPECT_EQ(client.FindShare("s")->readers, 0U);
  EXPECT_EQ(client.Allocate(60 * kMiB).bank_id(), 0U);
  // And with no further call, the daemon still hears.
  EXPECT_TRUE(Eventually([&] { return daemon.LeasedBytes() < 60 * kMiB; }));
}

TEST(Connection, ASilentAgentHoldsUpOnlyWhatDependsOnIt) {
  const Daemon daemon({kHostBank, "name=remote,kind=dpu,{agent}"});
  Client client = daemon.Connect(1h);
  client.SetLimit(MTIER_CACHE_LIMIT, 0, "remote");
  Block dropped = Stored(client, kMiB, 0, "remote");
  const Block remote = Stored(client, kMiB, 1, "remote");
  std::vector<Block> local(64);  // as many as there can be workers
  std::string bytes(kMiB, '-');
  std::string first(local.size(), '-');
  std::vector<mtier_span> spans = {remote.Span(bytes.data())};
  for (size_t i = 0; i < local.size(); ++i) {
    local[i] = Stored(client, 256 * kKiB, 2, "ram");
    spans.push_back(local[i].Span(&first[i], 0, 1));
  }
  daemon.agent().Pause();
  const Transfer stuck = client.ReadAsync(spans);
  const std::string next = Pattern(256 * kKiB, 3);
  for (Block& block : local) (void)block.WriteAsync(next.data());
  dropped.Free();
  const std::string unrelated = Pattern(20 * kMiB, 4);  // which needs a new lease, too
  EXPECT_TRUE(
      client.Allocate(unrelated.size(), "ram").WriteAsync(unrelated.data()).WaitFor(kPatience));
  EXPECT_FALSE(stuck.Ready());
  daemon.agent().Resume();
  stuck.Wait();
  EXPECT_TRUE(bytes == Pattern(kMiB, 1));
  for (const Block& block : local) EXPECT_TRUE(Holds(block, 3));
}

TEST(Connection, AnIdleClientSleeps) {
  const Daemon daemon;
  Client client = daemon.Connect();
  client.Allocate(kMiB).WriteAsync(Pattern(kMiB, 1).data()).Wait();
  const auto wake_ups = [] {
    std::string counts;  // of the library's threads, since a sanitizer's never sleeps
    for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
      std::ifstream status(thread.path() / "status");
      std::string line;
      if (!std::getline(status, line) || !line.starts_with("Name:\tmtier-")) continue;
      while (std::getline(status, line))
        counts += line.find("ctxt") != std::string::npos ? line : "";
    }
    EXPECT_NE(counts, "");
    return counts;
  };
  EXPECT_TRUE(Eventually([&] {
    const auto before = wake_ups();
    std::this_thread::sleep_for(1100ms);  // longer than any timer of the library's
    return wake_ups() == before;
  }));
}

TEST(Connection, BlocksOutliveARestartAndTheClientReconnects) {
  for (const int signal : {SIGTERM, SIGKILL}) {
    Daemon daemon;
    Client client = daemon.Connect(2s);
    const Block before = Stored(client, kMiB, 1);
    daemon.Stop(signal);
    EXPECT_TRUE(Holds(before, 1));
    EXPECT_TRUE(Gives([&] { client.Allocate(32 * kMiB); }, MTIER_UNAVAILABLE));
    daemon.Start();
    EXPECT_TRUE(Holds(Stored(client, 32 * kMiB, 2), 2));
    EXPECT_TRUE(Holds(before, 1));
    // The new connection answers notices too.
    EXPECT_EQ(daemon.Connect().Allocate(56 * kMiB).bank_id(), 0U);
  }
}

TEST(Connection, AnIdleChannelThatHasClosedIsReplaced) {
  const Daemon daemon;
  Client client = daemon.Connect();
  int closed = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    sockaddr_un peer{};
    socklen_t length = sizeof peer;
    if (getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &length) == 0 &&
        std::string_view(peer.sun_path).ends_with("/mtierd.sock")) {
      closed += shutdown(fd, SHUT_RDWR) == 0 ? 1 : 0;
    }
  }
  ASSERT_EQ(closed, 1);
  EXPECT_TRUE(Holds(Stored(client, 100, 1), 1));
}

TEST(Connection, AnIdleClientGivesUpItsCacheButNotItsData) {
  const Daemon daemon;
  Client idle = daemon.Connect();
  const Block kept = Stored(idle, 16 * kMiB, 1);
  idle.Reserve(48 * kMiB);
  Client other = daemon.Connect();
  const Block taken = Stored(other, 48 * kMiB, 2);
  EXPECT_TRUE(Gives([&] { other.Allocate(1); }, MTIER_OUT_OF_MEMORY));
  EXPECT_TRUE(Holds(kept, 1));
}

TEST(Connection, ManyThreadsShareASmallBank) {
  constexpr uint64_t kThreads = 8;
  const Daemon daemon({"kind=host,size=32MiB,reserve=0"});
  Client clients[] = {daemon.Connect(), daemon.Connect()};
  std::atomic<uint64_t> stored = 0;
  std::vector<std::future<void>> threads;
  threads.reserve(kThreads);
  for (uint64_t thread = 0; thread < kThreads; ++thread) {
    threads.push_back(InBackground([&, thread] {
      Client& client = clients[thread % 2];
      std::minstd_rand random(thread + 1);
      for (uint64_t seed = thread * 1000; seed < thread * 1000 + 60; ++seed) {
        const std::string bytes = Pattern(1 + random() % (kMiB >> random() % 8), seed);
        Block block = client.Allocate(bytes.size());
        const Transfer write = block.WriteAsync(bytes.data());
        stored += seed % 3 == 0 || Holds(block, seed) ? 1 : 0;
        block.Free();
        if (seed % 10 == 0) client.Trim();
        write.Wait();
      }
    }));
  }
  for (auto& thread : threads) thread.get();
  EXPECT_EQ(stored, kThreads * 60);
  for (const Client& client : clients) client.Trim();
  EXPECT_TRUE(Eventually([&] { return daemon.LeasedBytes() == 0; }));
}

TEST(Connection, DisconnectingLeavesNoDescriptorOrThread) {
  const Daemon daemon;
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  InBackground([] {}).get();  // a sanitizer starts its own thread with the first
  const auto descriptors_before = OpenDescriptors();
  const auto threads_before = threads();
  {
    Client client = daemon.Connect();
    client.Allocate(kMiB).WriteAsync(Pattern(kMiB, 1).data()).Wait();
  }
  EXPECT_TRUE(Eventually([&] { return OpenDescriptors() == descriptors_before; }));
  EXPECT_TRUE(Eventually([&] { return threads() <= threads_before; }));
}

}  // namespace
}  // namespace mtier::test
