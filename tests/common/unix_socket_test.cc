#include "common/unix_socket.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <array>

#include "common/protocol.h"
#include "tests/common/support.h"

namespace mtier::test {
namespace {

using State = Packet::State;

Fd NewSocket() { return Fd(socket(AF_UNIX, SOCK_SEQPACKET, 0)); }

TEST(UnixAddress, APathOfAnyLengthBindsAndConnects) {
  const TempDirectory temp;
  for (size_t length = 1; length <= 200; ++length) {
    const std::filesystem::path path = temp.path() / std::string(length, 'd') / "s";
    std::filesystem::create_directory(path.parent_path());
    const Fd listener = NewSocket();
    ASSERT_EQ(UnixAddress(path).Bind(listener.get()), 0);
    ASSERT_EQ(listen(listener.get(), 1), 0);
    EXPECT_TRUE(std::filesystem::is_socket(path));
    EXPECT_EQ(UnixAddress(path).Connect(NewSocket().get()), 0);
  }
}

TEST(UnixAddress, ALongNameIsAnErrorAndIsNeverCutShort) {
  const TempDirectory temp;
  EXPECT_EQ(UnixAddress(temp.path() / std::string(120, 's')).Bind(NewSocket().get()), ENAMETOOLONG);
  EXPECT_TRUE(std::filesystem::is_empty(temp.path()));
  EXPECT_EQ(UnixAddress(temp.path() / std::string(120, 'd') / "s").Bind(NewSocket().get()), ENOENT);
}

class Packets : public testing::Test {
 protected:
  void SetUp() override {
    std::array<int, 2> pair{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair.data()), 0);
    sender_.Reset(pair[0]);
    receiver_.Reset(pair[1]);
  }
  int Send(std::string_view bytes, int descriptor = -1) {
    return SendPacket(sender_.get(), bytes, descriptor);
  }
  Packet Receive(bool take = true) { return ReceivePacket(receiver_.get(), take); }

  Fd sender_;
  Fd receiver_;
  Fd file_{memfd_create("test", 0)};
};

TEST_F(Packets, KeepTheirBoundsAndTheirDescriptors) {
  ASSERT_EQ(write(file_.get(), "abc", 3), 3);
  ASSERT_EQ(Send("plain"), 0);
  ASSERT_EQ(Send("with", file_.get()), 0);
  const Packet plain = Receive();
  const Packet with = Receive();
  EXPECT_EQ(plain.bytes, "plain");
  EXPECT_FALSE(plain.descriptor);
  EXPECT_EQ(with.bytes, "with");
  EXPECT_EQ(lseek(with.descriptor.get(), 0, SEEK_END), 3);
  EXPECT_EQ(fcntl(with.descriptor.get(), F_GETFD), FD_CLOEXEC);
  EXPECT_EQ(Receive().state, State::kNone);
}

TEST_F(Packets, AnUnwantedDescriptorIsNotKept) {
  const auto before = OpenDescriptors();
  ASSERT_EQ(Send("x", file_.get()), 0);
  const Packet packet = Receive(false);
  EXPECT_EQ(packet.bytes, "x");
  EXPECT_EQ(OpenDescriptors(), before);
}

TEST_F(Packets, AtTheDescriptorLimitTheBytesStillArrive) {
  ASSERT_EQ(Send("x", file_.get()), 0);
  rlimit before{};
  getrlimit(RLIMIT_NOFILE, &before);
  const rlimit none{0, before.rlim_max};
  setrlimit(RLIMIT_NOFILE, &none);
  const Packet packet = Receive();
  setrlimit(RLIMIT_NOFILE, &before);
  EXPECT_EQ(packet.bytes, "x");
  EXPECT_FALSE(packet.descriptor);
}

TEST_F(Packets, OneOverTheLimitIsNeverHandedOnCutShort) {
  ASSERT_EQ(Send(std::string(kMaxPacketBytes, 'x')), 0);
  ASSERT_EQ(Send(std::string(kMaxPacketBytes + 1, 'x')), 0);
  EXPECT_EQ(Receive().bytes.size(), kMaxPacketBytes);
  EXPECT_EQ(Receive().state, State::kClosed);
}

TEST_F(Packets, TheLastWordsOfAPeerThatNeverReadAreHeard) {
  ASSERT_EQ(SendPacket(receiver_.get(), "hello"), 0);
  ASSERT_EQ(Send("refused"), 0);
  sender_.Reset();
  EXPECT_EQ(Receive().bytes, "refused");
  EXPECT_EQ(Receive().state, State::kClosed);
}

TEST_F(Packets, SendingNeitherBlocksNorRaisesASignal) {
  int error = 0;
  while (error == 0) error = Send("x");
  EXPECT_EQ(error, EAGAIN);
  receiver_.Reset();
  error = Send("x");
  EXPECT_TRUE(error == EPIPE || error == ECONNRESET) << error;
}

TEST_F(Packets, AWaitEndsAtItsDeadlineOrAtData) {
  EXPECT_FALSE(AwaitFd(receiver_.get(), POLLIN, Clock::now() - std::chrono::hours(1)));
  ASSERT_EQ(Send("x"), 0);
  EXPECT_TRUE(AwaitFd(receiver_.get(), POLLIN, Deadline::max()));
}

}  // namespace
}  // namespace mtier::test
