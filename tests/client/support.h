// What the tests of the public interface share: real daemons, and bounded waits.
#pragma once

#include <csignal>
#include <functional>
#include <future>
#include <optional>
#include <string>
#include <vector>

#include "common/fd.h"
#include "common/sizes.h"
#include "mtier/mtier.hpp"
#include "tests/client/bytes.h"
#include "tests/common/support.h"

namespace mtier::test {

using namespace std::chrono_literals;

/// Only a failing test waits this long.
inline constexpr auto kPatience = 30s;
/// How long held work is given to show that it is not held. Load can only make that pass.
inline constexpr auto kGlance = 15ms;

inline constexpr char kHostBank[] = "name=ram,kind=host,size=64MiB,reserve=0";

/// Waits for something that another thread or process does and gives no sign of.
bool Eventually(const std::function<bool()>& condition);

/// Whether `action` throws an Error with `status`, whose message has `part`.
testing::AssertionResult Gives(const std::function<void()>& action, mtier_status status,
                               std::string_view part = "");

std::future<void> InBackground(std::function<void()> action);
bool StillRuns(const std::future<void>& action);

/// What mtier_transfer_then reported. A second call would end the test's process.
class Callback {
 public:
  void Follow(const Transfer& transfer);
  bool Came(std::chrono::milliseconds within) const {
    return came_.wait_for(within) == std::future_status::ready;
  }

  mtier_status status = MTIER_INTERNAL;
  std::string message;
  std::thread::id thread;

 private:
  std::shared_ptr<std::promise<void>> promise_ = std::make_shared<std::promise<void>>();
  std::future<void> came_ = promise_->get_future();
};

/// A block that holds Pattern(size, seed).
Block Stored(Client& client, uint64_t size, uint64_t seed, const BankRef& bank = {});
bool Holds(const Block& block, uint64_t seed);

/// A real mtierd on a private socket, and on the fake driver. It ends with the test's process.
class Daemon {
 public:
  /// In a SPEC, {dir} stands for a directory of the daemon's own, and {agent} for the keys that
  /// lead to a real agent with the banks "ram" and "ssd". With `agent_keys`, this is an agent.
  explicit Daemon(const std::vector<std::string>& banks = {kHostBank},
                  const std::optional<std::string>& agent_keys = std::nullopt);
  ~Daemon();

  std::string socket() const { return directory_.path() / "mtierd.sock"; }
  Client Connect(std::chrono::milliseconds timeout = kPatience) const;
  /// Of bank 0, as the daemon counts them.
  uint64_t LeasedBytes() const;

  void Start();
  void Stop(int signal);
  void Pause() const;
  void Resume() const;
  const Daemon& agent() const { return *agent_; }

 private:
  std::string Log() const;
  std::string KeysOfAgent(bool encrypt);

  const TempDirectory directory_;
  std::vector<std::string> flags_;
  std::unique_ptr<Daemon> agent_;
  Fd supervisor_;
  pid_t pid_ = 0;
};

}  // namespace mtier::test
