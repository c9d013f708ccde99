// mtierctl: shows who holds what, and runs a command against a private daemon.
#include <fmt/core.h>

#include <CLI/CLI.hpp>

#include "client/ctl/listings.h"
#include "client/ctl/run.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;
constexpr int kNoDaemon = 3;

struct Listing {
  const char* name;
  const char* help;
  void (*show)(const Client& client, bool json);
};

// The first is the default.
constexpr Listing kListings[] = {
    {"status", "The daemon, and how full each bank is (the default)", ShowStatus},
    {"banks", "Each bank's figures, and what it runs on", ShowBanks},
    {"clients", "Who holds what", ShowClients},
};

struct Options {
  std::string socket;
  bool json = false;
  std::vector<std::string> banks;
  std::vector<std::string> command;
};

void Declare(CLI::App& app, Options& options) {
  const auto add_socket = [&](CLI::App* to) {
    // An unset shell variable must not mean the system's daemon.
    to->add_option("--socket", options.socket, "The daemon's socket")
        ->type_name("PATH")
        ->check([](const std::string& path) { return path.empty() ? "the path is empty" : ""; });
    return to;
  };
  const auto add_json = [&](CLI::App* to) {
    to->add_flag("--json", options.json, "Print an array of objects, with sizes in bytes");
  };
  add_json(add_socket(&app));
  for (const Listing& listing : kListings) {
    add_json(add_socket(app.add_subcommand(listing.name, listing.help)));
  }
  CLI::App* run = add_socket(app.add_subcommand("run", "Run a command against a private daemon"));
  run->add_option("--bank", options.banks, "A bank, such as name=ram,kind=host,size=4GiB")
      ->type_name("SPEC")
      ->allow_extra_args(false);
  run->add_option("COMMAND", options.command, "What to run, after --")->type_name("");
  app.require_subcommand(0, 1);
  app.set_version_flag("--version", fmt::format("mtierctl {}", mtier_version()));
  app.footer("Exit status: 0 done, 1 failed, 2 wrong usage, 3 no daemon; for run, the command's.");
  app.failure_message([](const CLI::App*, const CLI::Error& error) {
    return fmt::format("mtierctl: {}\nSee mtierctl --help.\n", Printable(error.what()));
  });
}

int Main(int argc, char** argv) {
  CLI::App app("Shows who holds what in mtierd's banks.", "mtierctl");
  Options options;
  Declare(app, options);
  // What follows "--" is kept from the parser, which would unquote and split it.
  char** dashes = std::find(argv, argv + argc, std::string_view("--"));
  try {
    app.parse(static_cast<int>(dashes - argv), argv);
    // Whether a "--" within the command is meant for it cannot be told.
    const bool divided = dashes != argv + argc && !options.command.empty();
    if (dashes != argv + argc) options.command.assign(dashes + 1, argv + argc);
    if (divided || app.got_subcommand("run") == options.command.empty()) {
      throw CLI::ValidationError("a command is run as: mtierctl run [--bank SPEC]... -- COMMAND");
    }
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }
  if (!options.command.empty())
    return RunWithDaemon(options.command, options.banks, options.socket);

  mtier_connect_options connect = MTIER_CONNECT_OPTIONS_INIT;
  connect.flags = MTIER_OBSERVER;
  if (!options.socket.empty()) connect.socket = options.socket.c_str();
  const Listing* chosen = std::begin(kListings);
  for (const Listing& listing : kListings) {
    if (app.got_subcommand(listing.name)) chosen = &listing;
  }
  chosen->show(Client(connect), options.json);
  if (std::fflush(stdout) != 0) throw std::runtime_error("cannot write the output");
  return 0;
}

}  // namespace
}  // namespace mtier::ctl

int main(int argc, char** argv) {
  try {
    return mtier::ctl::Main(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "mtierctl: %s\n", error.what());
    const auto* known = dynamic_cast<const mtier::Error*>(&error);
    const bool no_daemon = known != nullptr && known->status() == MTIER_UNAVAILABLE;
    return no_daemon ? mtier::ctl::kNoDaemon : mtier::ctl::kFailed;
  }
}
