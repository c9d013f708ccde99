#include "common/wire/frames.h"

#include "tests/common/wire_support.h"

namespace mtier::test {
namespace {

// What is sent can be changed, and then received.
struct Tape final : wire::Wire {
  void Send(std::initializer_list<std::span<const std::byte>> parts) override {
    for (const auto part : parts)
      bytes.append(reinterpret_cast<const char*>(part.data()), part.size());
  }
  void Receive(std::span<std::byte> part) override {
    if (part.size() > bytes.size()) throw wire::Broken("the tape ran out");
    bytes.erase(0, bytes.copy(reinterpret_cast<char*>(part.data()), part.size()));
  }
  bool Await(Deadline) override { return !bytes.empty(); }

  std::string bytes;
};

Tape Recorded(std::string_view message, std::span<const std::byte> payload = {}) {
  Tape tape;
  wire::SendFrame(tape, message, payload);
  return tape;
}

TEST(Frames, HaveTheLayoutThatTheProtocolStates) {
  using namespace std::string_literals;
  EXPECT_EQ(Recorded("abc").bytes,
            "mtr1\x03\0\0\0\xfc\xff\xff\xff\x50\x39\x2f\x89\x94\x5f\xaf\x78"s + "abc");
}

TEST(Frames, LeaveThePayloadToTheCaller) {
  const Bytes payload = Noise(100);
  for (const std::string_view message : {"", "a message"}) {
    Tape tape = Recorded(message, payload);
    EXPECT_EQ(wire::ReceiveFrame(tape, wire::kMaxFrameBytes), message);
    Bytes rest(payload.size());
    tape.Receive(rest);
    EXPECT_EQ(rest, payload);
    EXPECT_EQ(tape.bytes, "");
  }
}

TEST(Frames, EveryFlippedBitIsGarbledAndNotWaitedOut) {
  for (const std::string_view message : {"", "a message"}) {
    const Tape good = Recorded(message);
    for (size_t bit = 0; bit < good.bytes.size() * 8; ++bit) {
      Tape tape = good;
      tape.bytes[bit / 8] = static_cast<char>(tape.bytes[bit / 8] ^ 1 << bit % 8);
      EXPECT_THROW(wire::ReceiveFrame(tape, wire::kMaxFrameBytes), wire::Corrupted) << bit;
    }
  }
}

TEST(Frames, OneOverTheLimitIsRefusedUnread) {
  const std::string message(1000, 'x');
  Tape fits = Recorded(message);
  EXPECT_EQ(wire::ReceiveFrame(fits, 1000), message);
  Tape over = Recorded(message);
  EXPECT_TRUE(Breaks([&] { wire::ReceiveFrame(over, 999); }, "over 999 bytes"));
  EXPECT_EQ(over.bytes, message);
}

TEST(Frames, AMessageThatDoesNotParseIsGarbled) {
  struct Choosy {
    static bool ParseFromString(const std::string& bytes) { return bytes == "good"; }
  };
  Tape good = Recorded("good");
  EXPECT_NO_THROW(wire::Receive<Choosy>(good));
  Tape bad = Recorded("bad");
  EXPECT_THROW(wire::Receive<Choosy>(bad), wire::Corrupted);
}

}  // namespace
}  // namespace mtier::test
