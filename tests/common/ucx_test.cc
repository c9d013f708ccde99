// What is true of the UCX wire alone: it checks sizes, and leaves the process as it found it.

#include <dlfcn.h>

#include <csignal>
#include <future>
#include <map>
#include <set>

#include "tests/common/wire_support.h"

namespace mtier::test {
namespace {

namespace fs = std::filesystem;

void ExpectToCarry(const Wires& wires) {
  const Bytes sent = Noise(1 << 20);
  auto sender = std::async(std::launch::async, [&] { wires.far->Send({sent}); });
  Bytes part(sent.size());
  wires.near->Receive(part);
  sender.get();
  EXPECT_TRUE(part == sent);
}

// The peer in a prefix of its own, with `plugin` unless that is null.
std::string Install(const TempDirectory& prefix, const char* plugin) {
  fs::create_directory(prefix.path() / "bin");
  fs::create_directory(prefix.path() / "lib");
  fs::copy(WIRE_PEER, prefix.path() / "bin/peer");
  if (plugin != nullptr) fs::copy(plugin, prefix.path() / "lib/libmtier_ucx.so");
  return prefix.path() / "bin/peer";
}

void ExpectRefusal(Peer& peer, std::string_view part) {
  EXPECT_EQ(peer.Wait(), kPeerRefused);
  EXPECT_TRUE(peer.Output().starts_with("cannot use UCX")) << peer.Output();
  EXPECT_NE(peer.Output().find(part), std::string::npos) << peer.Output();
}

// The first instructions of the functions that UCX would patch.
std::map<std::string, std::string> MemoryFunctions() {
  void* libc = dlopen("libc.so.6", RTLD_NOW | RTLD_NOLOAD);
  std::map<std::string, std::string> code;
  for (const char* name : {"mmap", "munmap", "mremap", "madvise", "brk"}) {
    code[name].assign(static_cast<const char*>(dlsym(libc, name)), 16);
  }
  return code;
}

// Before any test has loaded UCX.
const auto kOriginalMemoryFunctions = MemoryFunctions();

TEST(Ucx, AMessageOfTheWrongSizeBreaksTheWire) {
  const std::pair<size_t, size_t> cases[] = {
      {19, 20}, {21, 20}, {1 << 20, 20}, {20, 1 << 20}, {(1 << 20) + 1, 1 << 20}};
  for (const auto& sizes : cases) {
    const Wires wires("Ucx");
    auto sender = std::async(std::launch::async, [&] {
      Bytes part = Noise(sizes.first);
      return Breaks([&] {
        wires.far->Send({part});
        wires.far->Receive(part);
      });
    });
    Bytes part(sizes.second + 1);
    EXPECT_TRUE(Breaks([&] { wires.near->Receive(std::span(part).first(sizes.second)); }, "due"));
    EXPECT_EQ(part.back(), std::byte{0});
    EXPECT_TRUE(Breaks([&] { wires.near->Send({part}); }, "due"));
    shutdown(wires.sockets.near.get(), SHUT_RDWR);
    EXPECT_TRUE(sender.get());
  }
}

TEST(Ucx, AnAddressThatIsNotOneIsRefused) {
  const Sockets sockets;
  const std::string good = wire::OpenUcxWire(sockets.far.get(), kLongPatience)->address();
  for (const std::string& bad :
       {std::string(), std::string("junk"), good.substr(0, good.size() - 1), good + "x"}) {
    const auto wire = wire::OpenUcxWire(sockets.near.get(), kLongPatience);
    EXPECT_TRUE(Breaks([&] { wire->Connect(bad, kTag); }, "not a UCX address"));
  }
}

TEST(Ucx, ThePeersOwnSettingsWinAndMustAgree) {
  Peer peer("Ucx", "send", WIRE_PEER, {"UCX_TCP_RX_SEG_SIZE=1M"});
  EXPECT_TRUE(Breaks([&] { OpenWire("Ucx", peer.socket(), kLongPatience); },
                     "UCX_TCP_RX_SEG_SIZE is 262144 here and 1048576 at the peer"));
  EXPECT_EQ(peer.Wait(), kPeerBroken);
}

TEST(Ucx, SettingsThatLeaveNoDeviceAreExplained) {
  Peer peer("Ucx", "send", WIRE_PEER, {"UCX_NET_DEVICES=absent0"});
  ExpectRefusal(peer, "no usable transports");
}

TEST(Ucx, ThePluginIsFoundWhereverThePrefixLies) {
  EXPECT_TRUE(wire::HasUcx());
  const TempDirectory prefix;
  const Peer peer("Ucx", "send", Install(prefix, UCX_PLUGIN));
  Bytes part(kStreamPartBytes);
  OpenWire("Ucx", peer.socket(), kLongPatience)->Receive(part);
  EXPECT_EQ(part.back(), std::byte{1});
}

TEST(Ucx, AMissingPluginIsExplained) {
  const TempDirectory prefix;
  Peer peer("Ucx", "send", Install(prefix, nullptr));
  ExpectRefusal(peer, "libmtier_ucx.so is not installed");
}

TEST(Ucx, APluginOfAnotherVersionIsRefused) {
  const TempDirectory prefix;
  Peer peer("Ucx", "send", Install(prefix, OTHER_UCX_PLUGIN));
  ExpectRefusal(peer, "is of version 0.0.1/0, not " MTIER_VERSION);
}

TEST(Ucx, ItListensOnlyOnTheSocketsInterface) {
  const Wires wires("Ucx");
  std::set<std::string> hosts;
  for (const auto& entry : fs::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    int listening = 0;
    socklen_t size = sizeof listening;
    if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listening, &size) != 0 || !listening) continue;
    wire::Address address{.length = sizeof address.storage};
    getsockname(fd, reinterpret_cast<sockaddr*>(&address.storage), &address.length);
    hosts.insert(wire::HostPort::Parse(address.Text(), 0).host);
  }
  EXPECT_EQ(hosts, std::set<std::string>{"127.0.0.1"});
}

TEST(Ucx, AnyLoopbackAddressServes) {
  const Sockets sockets("127.0.0.2");
  EXPECT_NE(wire::OpenUcxWire(sockets.far.get(), kLongPatience)->address(), "");
}

TEST(Ucx, SignalsStayTheProgramsOwn) {
  const Wires wires("Ucx");
  ExpectToCarry(wires);
  for (const int signal : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGHUP, SIGALRM}) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    EXPECT_TRUE(action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) << signal;
  }
  stack_t stack{};
  sigaltstack(nullptr, &stack);
  EXPECT_EQ(stack.ss_flags, SS_DISABLE);

  int others = 0;
  for (const auto& task : fs::directory_iterator("/proc/self/task")) {
    std::ifstream status(task.path() / "status");
    std::string word;
    while (status >> word && word != "SigBlk:") continue;
    uint64_t mask = 0;
    if (!(status >> std::hex >> mask)) continue;  // a thread that has just ended
    const bool blocked = (mask >> (SIGTERM - 1) & 1) != 0;
    const bool main = task.path().filename() == std::to_string(getpid());
    EXPECT_NE(blocked, main) << task.path();
    others += main ? 0 : 1;
  }
  EXPECT_GT(others, 0);
}

TEST(Ucx, MemoryFunctionsStayTheProgramsOwn) {
  ExpectToCarry(Wires("Ucx"));
  EXPECT_EQ(MemoryFunctions(), kOriginalMemoryFunctions);
}

TEST(Ucx, AForkedChildIsRefusedAndDoesNoHarm) {
  Wires wires("Ucx");
  ExpectToCarry(wires);
  const auto child = [&] {
    const Sockets sockets;
    Bytes part(1);
    const bool refused = Fails([&] { wire::OpenUcxWire(sockets.near.get(), kLongPatience); },
                               Code::kUnsupported, {"forked", "transport=tcp"}) &&
                         Breaks([&] { wires.near->Send({part}); }, "forked");
    wires.near.reset();
    wires.far.reset();
    std::exit(refused ? 0 : 1);
  };
  EXPECT_EXIT(child(), testing::ExitedWithCode(0), "^$");
  ExpectToCarry(wires);
  ExpectToCarry(Wires("Ucx"));
}

}  // namespace
}  // namespace mtier::test
