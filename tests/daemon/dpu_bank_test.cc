#include <fcntl.h>
#include <spawn.h>
#include <spdlog/spdlog.h>
#include <sys/wait.h>

#include <array>
#include <sstream>

#include "common/wire/greeting.h"
#include "daemon/banks/dpu/agent_client.h"
#include "tests/common/support.h"
#include "tests/daemon/bank_contract.h"

namespace mtier::daemon {
namespace {

using namespace std::chrono_literals;

constexpr char kToken[] = "a token for the tests";
constexpr auto kPatience = 60s;

// A real mtierd. It ends with this process, however that ends.
class Agent {
 public:
  static Agent& Get() {
    static Agent agent;
    return agent;
  }

  Agent(const Agent&) = delete;
  Agent& operator=(const Agent&) = delete;
  ~Agent() {
    client_.reset();
    supervisor_.Reset();
    waitpid(pid_, nullptr, 0);
  }

  std::string Spec() const {
    return fmt::format("kind=dpu,address={},token_file={}", address_, token_file_);
  }

  // Freeing goes on in the background on both sides. It has ended once the agent counts no more
  // than it has mapped for its holders.
  uint64_t Leased() const {
    const Deadline give_up = Clock::now() + kPatience;
    const AgentEndpoint endpoint = client_->watch().Endpoint(give_up).value();
    client_->AwaitReleases(give_up);
    v1::AgentRequest request;
    request.mutable_find_bank();
    while (true) {
      const uint64_t bytes =
          client_->Call({}, endpoint, request).find_bank().banks(0).leased_bytes();
      if (bytes == Mapped() || Clock::now() > give_up) return bytes;
      std::this_thread::yield();
    }
  }

 private:
  Agent() {
    spdlog::default_logger();  // made first, so that it outlasts the threads that log
    std::filesystem::permissions(token_file_, std::filesystem::perms::owner_read);
    Spawn();
    char ready = 0;
    const bool started = read(supervisor_.get(), &ready, 1) == 1;
    std::stringstream log;
    log << std::ifstream(directory_.path() / "log").rdbuf();
    const size_t at = log.str().find("127.0.0.1:");
    if (!started || at == std::string::npos) Fail(Code::kInternal, "no agent: {}", log.str());
    address_ =
        fmt::format("127.0.0.1:{}", std::stoi(log.str().substr(log.str().find(':', at) + 1)));
    // The banks under test share it, so what one leaves to be released still is.
    client_ = AgentClient::To(wire::HostPort::Parse(address_, 0), {kToken});
    client_->Start();
  }

  void Spawn() {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      FailErrno(errno, "make a socket pair");
    }
    supervisor_.Reset(ends[0]);
    const Fd theirs(ends[1]);
    std::vector<std::string> command = {
        std::string(MTIER_BUILD_DIR) + "/bin/mtierd",
        "--config=/dev/null",
        "--socket=" + (directory_.path() / "socket").string(),
        "--bank=kind=host,size=128MiB,reserve=0",
        "--agent=listen=127.0.0.1:0,grace=600s,chunk=8MiB,token_file=" + token_file_,
        "--supervisor-fd=0"};
    std::vector<char*> arguments(command.size() + 1);
    std::ranges::transform(command, arguments.begin(), [](auto& word) { return word.data(); });
    const std::string log = directory_.path() / "log";
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDIN_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT,
                                     0600);
    const int error =
        posix_spawn(&pid_, arguments[0], &actions, nullptr, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    if (error != 0) FailErrno(error, "start mtierd");
  }

  uint64_t Mapped() const {
    std::ifstream maps(fmt::format("/proc/{}/maps", pid_));
    uint64_t bytes = 0;
    for (std::string line; std::getline(maps, line);) {
      if (line.find("/memfd:") == std::string::npos) continue;
      bytes += std::stoull(line.substr(line.find('-') + 1), nullptr, 16) -
               std::stoull(line, nullptr, 16);
    }
    return bytes;
  }

  test::TempDirectory directory_;
  std::string token_file_ = directory_.Write("token", kToken);
  pid_t pid_ = -1;
  Fd supervisor_;
  std::string address_;
  std::shared_ptr<AgentClient> client_;
};

// With nothing but the ticket.
void ReadAndWrite(const Handle& handle, uint64_t size, const Visit& visit) {
  v1::Ticket ticket;
  ticket.ParseFromString(handle.bytes);
  const wire::Address address = wire::Resolve(wire::HostPort::Parse(ticket.address(), 0)).at(0);
  const Fd socket = wire::NewSocket(address);
  wire::Connect(socket.get(), address, kPatience);
  v1::AgentHello hello;
  hello.set_role(v1::ROLE_DATA);
  hello.set_holder_id(ticket.holder_id());
  const auto greeted = wire::Greet({socket.get(), kPatience}, {ticket.holder_key()}, hello);
  wire::Wire& connection = *greeted.wire;

  v1::DataRequest whole;
  whole.set_lease_id(ticket.lease_id());
  whole.add_ranges()->set_length(size);
  std::vector<unsigned char> bytes(size);
  v1::AgentRequest request;
  *request.mutable_read() = whole;
  wire::Send(connection, request);
  wire::ThrowIfRefusal(wire::Receive<v1::AgentReply>(connection));
  connection.Receive(std::as_writable_bytes(std::span(bytes)));
  visit(bytes);
  *request.mutable_write() = whole;
  wire::Send(connection, request, std::as_bytes(std::span(bytes)));
  wire::ThrowIfRefusal(wire::Receive<v1::AgentReply>(connection));
}

INSTANTIATE_TEST_SUITE_P(Dpu, BankContract,
                         testing::Values(Subject{.name = "tcp",
                                                 .spec = [] { return Agent::Get().Spec(); },
                                                 .handle_type = v1::HANDLE_TYPE_TICKET,
                                                 .reach = ReadAndWrite,
                                                 .held = [] { return Agent::Get().Leased(); },
                                                 .knows_its_limit = false}),
                         testing::PrintToStringParamName());

v1::Holder HolderNamed(const std::string& id) {
  v1::Holder holder;
  holder.set_id(id);
  return holder;
}

// Returns how many leases the queue had.
size_t Drain(ReleaseQueue& queue) {
  // Holders are served in the order of their ids.
  queue.Farewell(HolderNamed("~"));
  for (size_t count = 0;;) {
    const v1::AgentRequest request = queue.Next().value();
    queue.Done(request);
    EXPECT_LT(request.ByteSizeLong(), wire::kMaxFrameBytes);
    if (request.holder().id() == "~") return count;
    count += request.release().lease_ids_size();
  }
}

TEST(ReleaseQueue, OffersARequestUntilItIsDoneAndKeepsWhatCameMeanwhile) {
  ReleaseQueue queue;
  queue.Release(HolderNamed("a"), 1, false);
  const v1::AgentRequest first = queue.Next().value();
  EXPECT_EQ(queue.Next().value().SerializeAsString(), first.SerializeAsString());
  queue.Release(HolderNamed("a"), 2, false);
  queue.Done(first);
  EXPECT_EQ(queue.Next().value().release().lease_ids(0), 2);
  queue.Close();
  EXPECT_FALSE(queue.Next());
}

TEST(ReleaseQueue, RepeatsALeaseInDoubt) {
  ReleaseQueue queue;
  queue.Release(HolderNamed("a"), 7, true);
  queue.Done(queue.Next().value());
  EXPECT_EQ(queue.Next().value().release().lease_ids(0), 7);
}

TEST(ReleaseQueue, IsBoundedAndHasRoomAgainOnceDrained) {
  ReleaseQueue queue;
  for (int round = 0; round < 2; ++round) {
    for (uint64_t lease = 0; lease < 70'000; ++lease)
      queue.Release(HolderNamed("a"), ~lease, false);
    EXPECT_EQ(Drain(queue), 65'536);
  }
}

}  // namespace
}  // namespace mtier::daemon
