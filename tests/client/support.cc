#include "tests/client/support.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <sstream>
#include <thread>

namespace mtier::test {
namespace {

constexpr int kSupervisorFd = 3;

// No test may find a daemon that it did not start, or depend on the caller's settings.
[[gnu::constructor]] void IsolateEnvironment() {
  setenv("MTIER_SOCKET", "/dev/null/no-daemon", 1);
  setenv("FAKE_CUDA_IMEX", "1", 1);
  for (const char* name : {"MTIER_JOB", "SLURM_JOB_ID", "MTIER_TIMEOUT", "CUDA_VISIBLE_DEVICES"}) {
    unsetenv(name);
  }
}

std::vector<char*> Pointers(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  return pointers;
}

}  // namespace

bool Eventually(const std::function<bool()>& condition) {
  const auto give_up = std::chrono::steady_clock::now() + kPatience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > give_up) return false;
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

testing::AssertionResult Gives(const std::function<void()>& action, mtier_status status,
                               std::string_view part) {
  try {
    action();
  } catch (const Error& error) {
    const bool named = std::string_view(error.what()).find(part) != std::string_view::npos;
    return testing::AssertionResult(error.status() == status && named)
           << "status " << error.status() << ": " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

std::future<void> InBackground(std::function<void()> action) {
  return std::async(std::launch::async, std::move(action));
}

bool StillRuns(const std::future<void>& action) {
  return action.wait_for(kGlance) == std::future_status::timeout;
}

void Callback::Follow(const Transfer& transfer) {
  const auto record = [](void* argument, mtier_status outcome) {
    auto& self = *static_cast<Callback*>(argument);
    self.status = outcome;
    self.message = mtier_last_error();
    self.thread = std::this_thread::get_id();
    std::shared_ptr(self.promise_)->set_value();  // a copy, since the test may end at once
  };
  EXPECT_EQ(mtier_transfer_then(transfer.get(), record, this), MTIER_OK);
}

Block Stored(Client& client, uint64_t size, uint64_t seed, const BankRef& bank) {
  Block block = client.Allocate(size, bank);
  block.Write(Pattern(size, seed).data());
  return block;
}

bool Holds(const Block& block, uint64_t seed) {
  std::string bytes(block.size(), '\0');
  block.Read(bytes.data());
  return bytes == Pattern(block.size(), seed);
}

// NOLINTBEGIN(misc-no-recursion): an agent has no agent of its own.
Daemon::Daemon(const std::vector<std::string>& banks,
               const std::optional<std::string>& agent_keys) {
  for (const std::string& bank : banks) {
    const bool remote = bank.find("{agent}") != std::string::npos;
    const bool encrypt = bank.find("encrypt=false") == std::string::npos;
    flags_.push_back("--bank=" +
                     fmt::format(fmt::runtime(bank), fmt::arg("dir", directory_.path().string()),
                                 fmt::arg("agent", remote ? KeysOfAgent(encrypt) : "")));
  }
  if (agent_keys) {
    const std::string token = directory_.path() / "token";
    std::ofstream(token) << "a token for the tests";
    std::filesystem::permissions(token, std::filesystem::perms::owner_read);
    flags_.push_back(
        fmt::format("--agent=listen=127.0.0.1:0,token_file={},{}", token, *agent_keys));
  }
  Start();
}

Daemon::~Daemon() {
  if (pid_ != 0) Stop(SIGTERM);
  EXPECT_EQ(Log().find("fake CUDA violation"), std::string::npos) << Log();
}

std::string Daemon::Log() const {
  std::ostringstream log;
  log << std::ifstream(directory_.path() / "log").rdbuf();
  return log.str();
}

std::string Daemon::KeysOfAgent(bool encrypt) {
  if (!agent_) {
    agent_.reset(new Daemon(  // NOLINT(modernize-make-unique): the lint would follow it

        std::vector<std::string>{"name=ram,kind=host,size=128MiB,reserve=0",
                                 "name=ssd,kind=disk,size=128MiB,path={dir}/ssd"},
        fmt::format("encrypt={}", encrypt)));
  }
  const std::string log = agent_->Log();
  const std::string_view host = "127.0.0.1:";
  return fmt::format("address={}{},token_file={}/token", host,
                     std::stoi(log.substr(log.find(host) + host.size())),
                     agent_->directory_.path().string());
}
// NOLINTEND(misc-no-recursion)

Client Daemon::Connect(std::chrono::milliseconds timeout) const {
  const std::string path = socket();
  mtier_connect_options options = MTIER_CONNECT_OPTIONS_INIT;
  options.socket = path.c_str();
  options.timeout_ms = timeout.count();
  return Client(options);
}

uint64_t Daemon::LeasedBytes() const { return Connect().Banks().at(0).leased_bytes; }

void Daemon::Start() {
  int ends[2] = {};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) FailErrno(errno, "start");
  supervisor_.Reset(ends[0]);
  Fd theirs(ends[1]);
  const std::string build = MTIER_BUILD_DIR;
  std::vector<std::string> command = {build + "/bin/mtierd", "--config=/dev/null",
                                      "--socket=" + socket(),
                                      "--supervisor-fd=" + std::to_string(kSupervisorFd)};
  command.insert(command.end(), flags_.begin(), flags_.end());
  std::vector<std::string> environment = {"LD_LIBRARY_PATH=" + build + "/fake_cuda",
                                          "FAKE_CUDA_IMEX=1"};
  for (const char* name : {"ASAN_OPTIONS", "LSAN_OPTIONS", "TSAN_OPTIONS", "UBSAN_OPTIONS"}) {
    if (const char* value = getenv(name)) environment.push_back(fmt::format("{}={}", name, value));
  }
  const std::string log = directory_.path() / "log";
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), kSupervisorFd);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(),
                                   O_WRONLY | O_CREAT | O_APPEND, 0600);
  const int error = posix_spawn(&pid_, command[0].c_str(), &actions, nullptr,
                                Pointers(command).data(), Pointers(environment).data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) FailErrno(error, "run mtierd");
  theirs.Reset();
  if (char ready = 0; read(supervisor_.get(), &ready, 1) == 1) return;
  Fail(Code::kInternal, "mtierd did not start: {}", Log());
}

void Daemon::Stop(int signal) {
  // First, since SIGCONT would cancel the stop that LeakSanitizer waits for as the daemon exits.
  if (signal != SIGKILL) Resume();
  kill(pid_, signal);
  int status = 0;
  waitpid(std::exchange(pid_, 0), &status, 0);
  EXPECT_TRUE(signal == SIGKILL || status == 0) << "mtierd ended with status " << status;
}

void Daemon::Pause() const {
  kill(pid_, SIGSTOP);
  waitpid(pid_, nullptr, WUNTRACED);
}

void Daemon::Resume() const { kill(pid_, SIGCONT); }

}  // namespace mtier::test
