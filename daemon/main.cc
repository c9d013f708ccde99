// mtierd: owns the node's spare memory as banks, and leases it to clients.
#include <sys/resource.h>
#include <sysexits.h>

#include <CLI/CLI.hpp>
#include <filesystem>

#include "common/failure.h"
#include "common/text.h"
#include "daemon/banks/gpu/probe.h"
#include "daemon/loop/listeners.h"
#include "daemon/serve.h"
#include "daemon/setup.h"
#include "daemon/systemd/manager.h"

namespace mtier::daemon {
namespace {

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;

struct Options {
  Flags flags;
  bool check = false;
  bool reload = false;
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
  app.add_option("--metrics", options.flags.metrics, "Where to serve Prometheus metrics")
      ->type_name("HOST[:PORT]");
  auto* check = app.add_flag("--check", options.check,
                             "Check the configuration against this machine and exit");
  app.add_flag("--reload", options.reload, "Have the running daemon read its configuration again")
      ->excludes(check);
  app.add_option("--log-level", options.log_level, "debug, info (the default), warning or error")
      ->type_name("LEVEL")
      ->transform(CLI::IsMember({"debug", "info", "warning", "warn", "error"}, CLI::ignore_case)
                      .description(""));
  app.add_option("--supervisor-fd", options.supervisor,
                 "A socket to write one byte to when ready; its closing stops the daemon")
      ->type_name("FD");
  app.add_flag("--temporary", options.flags.temporary,
               "It will not be started again. Its default disk bank is that of mtierctl run");
  app.add_flag("--require-gpus", options.flags.require_gpus,
               "Fail if a gpu bank cannot be opened, instead of retrying; --temporary implies it");
  // An unset shell variable must not mean the default.
  for (const char* name : {"--config", "--socket", "--socket-mode", "--admin-group"}) {
    app.get_option(name)->check(
        [](const std::string& word) { return word.empty() ? "it is empty" : ""; });
  }
  app.set_version_flag("--version", "mtierd " MTIER_VERSION);
}

// Each client and each host segment takes descriptors.
void RaiseFileLimit() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

// Only the configuration knows where the daemon listens, and only mtierctl is a client.
[[noreturn]] void ReloadThroughCtl(const Config& config) {
  const auto ctl = std::filesystem::read_symlink("/proc/self/exe").replace_filename("mtierctl");
  execl(ctl.c_str(), "mtierctl", "reload", "--socket", config.socket.c_str(), nullptr);
  Fail(Code::kInternal, "cannot run {}: {}. Send the daemon SIGHUP instead", Quote(ctl.native()),
       ErrnoText(errno));
}

int Run(const Options& options) {
  RaiseFileLimit();
  const bool service =
      IsSystemdService() && !options.flags.temporary && !options.check && !options.reload;
  DescriptorStore store(service);
  // Checked before the file is read too, since reading it may be what fails.
  const std::string& flagged = options.flags.socket;
  bool has_dependents =
      !store.was_empty() || SocketLock::IsLeftAt(flagged.empty() ? DefaultSocket() : flagged);
  try {
    const Config config = LoadConfig(options.flags);
    has_dependents |= SocketLock::IsLeftAt(config.socket);
    if (options.reload) ReloadThroughCtl(config);
    options.check ? Check(config, options.flags)
                  : Serve(config, options.flags, store, options.supervisor);
    return 0;
  } catch (const Failure& failure) {
    std::fprintf(stderr, "mtierd: %s\n", failure.what());
    // The unit gives up on this status, and so empties the store. With shares there, or jobs
    // waiting, it must go on trying until the configuration or the machine has been mended.
    const bool give_up = service && !has_dependents && failure.code() == Code::kInvalidArgument;
    return give_up ? EX_CONFIG : kFailed;
  }
}

int Main(int argc, char** argv) {
  if (argc == 2 && std::string_view(argv[1]) == kProbeGpusFlag) AnswerGpuProbe();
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
  return Run(options);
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
