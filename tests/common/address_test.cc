#include "tests/common/wire_support.h"

namespace mtier::test {
namespace {

using wire::HostPort;

TEST(HostPort, ReadsWhatUsersWrite) {
  const std::pair<const char*, const char*> cases[] = {
      {"dpu0", "dpu0:7"},
      {" dpu-0.rack_1.example:65535 ", "dpu-0.rack_1.example:65535"},
      {"192.0.2.1:0", "192.0.2.1:0"},
      {"[2001:db8::1]:80", "[2001:db8::1]:80"},
      {"[2001:db8::1]", "[2001:db8::1]:7"},
      {"2001:db8::1", "[2001:db8::1]:7"},
      {"::", "[::]:7"},
      {"[::]:80", "[::]:80"},
      {"[::ffff:192.0.2.1]:80", "[::ffff:192.0.2.1]:80"},
      {"[fe80::1%eth0]:80", "[fe80::1%eth0]:80"}};
  for (const auto& [text, expected] : cases) {
    EXPECT_EQ(HostPort::Parse(text, 7).Text(), expected);
    EXPECT_EQ(HostPort::Parse(expected, 9).Text(), expected);
  }
}

TEST(HostPort, RefusesTheRest) {
  using namespace std::string_literals;
  const std::string cases[] = {"",
                               " ",
                               ":",
                               ":80",
                               "dpu0:",
                               "dpu0:65536",
                               "dpu0:-1",
                               "dpu0:8x",
                               "dpu0:80:80",
                               "dpu0::80",
                               "192.0.2.1:80:80",
                               "tcp://dpu0:80",
                               "dpu 0",
                               "dpü",
                               "dpu0%eth0",
                               "[]",
                               "[::1",
                               "::1]:80",
                               "[::1]80",
                               "[::1]:",
                               ":::",
                               "[fe80::1%]",
                               "::1\0x"s,
                               std::string(254, 'a')};
  for (const std::string& text : cases) {
    EXPECT_TRUE(Fails([&] { HostPort::Parse(text, 7); }, Code::kInvalidArgument,
                      {"is not an address", "HOST:PORT"}))
        << text;
  }
}

TEST(Address, ANumericOneResolvesToItself) {
  for (const char* text : {"127.0.0.1:80", "[::1]:65535"}) {
    EXPECT_EQ(wire::Resolve(HostPort::Parse(text, 7)).at(0).Text(), text);
  }
}

TEST(Address, APortWhereNothingListensIsBroken) {
  wire::Address address = wire::Resolve({"127.0.0.1", 0}).at(0);
  const Fd holder = wire::NewSocket(address);
  ASSERT_EQ(bind(holder.get(), address.get(), address.length), 0);
  getsockname(holder.get(), reinterpret_cast<sockaddr*>(&address.storage), &address.length);
  const Fd caller = wire::NewSocket(address);
  EXPECT_TRUE(Breaks([&] { wire::Connect(caller.get(), address, kLongPatience); }, "refused"));
}

}  // namespace
}  // namespace mtier::test
