// mtierd: owns the node's spare memory as banks, and leases it to clients.
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <systemd/sd-daemon.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <filesystem>

#include "common/failure.h"
#include "common/protocol.h"
#include "common/sizes.h"
#include "common/text.h"
#include "daemon/agent/server.h"
#include "daemon/service/broker.h"
#include "daemon/service/grpc_server.h"
#include "daemon/service/listeners.h"
#include "daemon/service/router.h"
#include "daemon/service/side_server.h"

namespace mtier::daemon {
namespace {

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;
// A client that was let in on the side socket has its gRPC connection still to make.
constexpr unsigned kSideHeadroom = 32;
constexpr unsigned kGrpcHeadroom = 16;

struct Options {
  Flags flags;
  bool check = false;
  std::string log_level = "info";
  int supervisor = -1;
};

void Declare(CLI::App& app, Options& options) {
  app.add_option("--config", options.flags.config,
                 fmt::format("Configuration file (default: {}, if there)", kDefaultConfigPath))
      ->type_name("FILE");
  app.add_option("--socket", options.flags.socket, "Where to listen")->type_name("PATH");
  app.add_option("--socket-mode", options.flags.socket_mode, "Who may connect (default: 0660)")
      ->type_name("MODE");
  app.add_option("--admin-group", options.flags.admin_group,
                 "Whose members administer, beside root and the daemon's user")
      ->type_name("GROUP");
  app.add_option("--bank", options.flags.banks,
                 "A bank, such as name=ram,kind=host,size=4GiB; replaces the file's banks")
      ->type_name("SPEC")
      ->allow_extra_args(false);
  app.add_option_function<std::string>(
         "--agent", [&options](const std::string& spec) { options.flags.agent = spec; },
         "Serve the host and disk banks to other nodes: listen=HOST[:PORT],token_file=FILE")
      ->type_name("SPEC");
  app.add_flag("--check", options.check, "Check the configuration against this machine and exit");
  app.add_option("--log-level", options.log_level, "debug, info (the default), warning or error")
      ->type_name("LEVEL")
      ->transform(CLI::IsMember({"debug", "info", "warning", "warn", "error"}, CLI::ignore_case)
                      .description(""));
  app.add_option("--supervisor-fd", options.supervisor,
                 "A socket to write one byte to when ready; its closing stops the daemon")
      ->type_name("FD");
  app.add_flag("--temporary", options.flags.temporary,
               "It will not be started again, so the default disk bank keeps no shares for that");
  app.set_version_flag("--version", "mtierd " MTIER_VERSION);
}

void SetUpLog(const std::string& level) {
  spdlog::set_default_logger(spdlog::stderr_logger_mt("mtierd"));
  spdlog::set_level(spdlog::level::from_str(level));
  // The journal adds the time itself.
  spdlog::set_pattern(Environment("JOURNAL_STREAM").empty() ? "%Y-%m-%d %T mtierd %l: %v"
                                                            : "%l: %v");
}

// Before any thread starts, so that all inherit the mask.
Fd CatchStopSignals() {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGHUP, SIG_IGN);
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  return Fd(signalfd(-1, &signals, SFD_CLOEXEC));
}

// Each client and each host segment takes descriptors.
void RaiseFileLimit() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

std::vector<std::string> Summary(const Config& config, const Catalog& catalog) {
  std::vector<std::string> lines;
  for (BankId id = 0; id < catalog.size(); ++id) {
    const Ledger::Limits limits = catalog.LimitsAt(id, catalog.bank(id).facts().capacity);
    const v1::Bank bank = catalog.Describe(id, {limits});
    lines.push_back(fmt::format("bank {} {}: {} ({})", id, Quote(bank.name()),
                                FormatSize(bank.capacity_bytes()), bank.detail()));
    if (bank.has_overflow_bank_id()) {
      lines.back() += ", overflows to " + Quote(catalog.name(bank.overflow_bank_id()));
    }
    for (const auto& [key, quota] : {std::pair("client_quota", limits.client_quota),
                                     std::pair("user_quota", limits.user_quota)}) {
      if (quota == Ledger::kNoQuota) continue;
      // Where the size is an agent's to tell, a percentage cannot be worked out yet.
      const std::string written = Printable(config.banks[id].settings.Get(key, "").value);
      lines.back() +=
          fmt::format(", {} {}", key, limits.capacity > 0 ? FormatSize(quota) : written);
    }
    const char* separator = ", allow_groups ";
    for (const Group& group : config.banks[id].allow_groups) {
      lines.back() += std::exchange(separator, " ") + Quote(group.name);
    }
    for (const std::string& fallback : bank.fallbacks()) {
      lines.push_back(fmt::format("bank {} uses {}", id, fallback));
    }
  }
  if (config.admin_group) lines.push_back("admin_group " + Quote(config.admin_group->name));
  return lines;
}

Catalog OpenCatalog(std::vector<BankConfig> banks, bool serving) {
  std::vector<std::string> fallbacks = SideServer::Fallbacks();
  if (std::string why = DropUnusableDefault(banks, serving); !why.empty()) fallbacks.push_back(why);
  return {std::move(banks), std::move(fallbacks)};
}

std::optional<agent::Settings> ReadAgent(const Config& config) {
  return config.agent ? std::optional(agent::Settings::Read(config)) : std::nullopt;
}

// An agent is of use with no socket, and a user with no XDG_RUNTIME_DIR has no place for one.
bool GoesWithoutSocket(const Config& config, const Flags& flags) {
  if (!config.agent || !flags.socket.empty() || config.socket != kSystemSocket) return false;
  std::filesystem::path directory = std::filesystem::path(kSystemSocket).parent_path();
  if (access(directory.c_str(), F_OK) != 0) directory = directory.parent_path();
  return access(directory.c_str(), W_OK) != 0;
}

std::string NoSocketText() {
  return fmt::format("no socket, since this user cannot create {}. For mtierctl, give --socket",
                     Quote(kSystemSocket));
}

void Check(const Config& config, const Options& options) {
  const std::optional<agent::Settings> agent = ReadAgent(config);
  if (agent) agent::CheckHost(*agent);
  const Catalog catalog = OpenCatalog(config.banks, false);
  for (const std::string& line : Summary(config, catalog)) fmt::print("{}\n", line);
  if (agent) fmt::print("agent on {} ({})\n", agent->where.Text(), agent->Summary());
  fmt::print("{}\nThe configuration is valid.\n",
             GoesWithoutSocket(config, options.flags)
                 ? NoSocketText()
                 : fmt::format("socket {}, mode {:04o}", Quote(config.socket), config.socket_mode));
}

void Serve(const Config& config, const Options& options) {
  const int supervisor = options.supervisor;
  const std::optional<agent::Settings> agent = ReadAgent(config);
  const Fd stop_signals = CatchStopSignals();
  RaiseFileLimit();
  std::optional<SocketLock> lock;
  if (!GoesWithoutSocket(config, options.flags)) lock.emplace(config.socket);
  const Catalog catalog = OpenCatalog(config.banks, true);
  const std::string boot_id = NewToken();
  Broker broker(catalog, Access(config, geteuid()));
  Router router(catalog, broker, Access(config, geteuid()));
  EventLoop loop;
  SideServer side(loop, router, boot_id);
  GrpcServer grpc(catalog, router, boot_id);
  for (BankId id = 0; id < catalog.size(); ++id) catalog.bank(id).Start();
  broker.Recover();

  std::optional<agent::Server> agent_server;
  if (agent) agent_server.emplace(loop, *agent, catalog, broker, boot_id);
  std::optional<Listener> side_listener;
  std::optional<Listener> grpc_listener;
  if (lock) {
    side_listener.emplace(
        loop, config.socket + kSideSocketSuffix, SOCK_SEQPACKET, config.socket_mode,
        Door{kSideHeadroom, [&](Fd fd) { side.Adopt(std::move(fd)); }, SideServer::Refuse});
    grpc_listener.emplace(loop, config.socket, SOCK_STREAM, config.socket_mode,
                          Door{kGrpcHeadroom, [&](Fd fd) { grpc.Adopt(std::move(fd)); }});
  }
  const EventLoop::Watch signal_watch(loop, stop_signals.get(), [&] { loop.Stop(); });
  std::optional<EventLoop::Watch> supervisor_watch;
  if (supervisor >= 0) supervisor_watch.emplace(loop, supervisor, [&] { loop.Stop(); });

  router.Refresh();
  for (const std::string& line : Summary(config, catalog)) spdlog::info("{}", line);
  spdlog::info("ready {}", lock ? "on " + Quote(config.socket) : "with " + NoSocketText());
  sd_notify(0, "READY=1");
  if (supervisor >= 0) send(supervisor, "\n", 1, MSG_NOSIGNAL);
  loop.Run();
  sd_notify(0, "STOPPING=1");
  spdlog::info("stopping");
}

int Main(int argc, char** argv) {
  CLI::App app("Owns this node's spare memory as banks, and leases it to training processes.",
               "mtierd");
  Options options;
  Declare(app, options);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }
  SetUpLog(options.log_level);
  const Config config = LoadConfig(options.flags);
  options.check ? Check(config, options) : Serve(config, options);
  return 0;
}

}  // namespace
}  // namespace mtier::daemon

int main(int argc, char** argv) {
  try {
    return mtier::daemon::Main(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "mtierd: %s\n", error.what());
    return mtier::daemon::kFailed;
  }
}
