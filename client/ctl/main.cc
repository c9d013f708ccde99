// mtierctl: a table of verbs, and the parsing of their arguments.
#include <fmt/core.h>

#include <CLI/CLI.hpp>

#include "client/ctl/completion/completion.h"
#include "client/ctl/terminal.h"
#include "client/ctl/verbs.h"
#include "common/failure.h"
#include "common/protocol.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

// So that --help fits in 80 columns.
constexpr size_t kHelpIndent = 22;
constexpr double kMinInterval = 0.05;
constexpr double kMaxInterval = 3600;
constexpr uint64_t kMaxBatchSize = uint64_t{1} << 20;

// Refuses empty text, so that an unset shell variable cannot mean the system's daemon or all banks.
CLI::Option* AddText(CLI::App& app, const char* name, std::string& value, const char* help) {
  return app.add_option(name, value, help)->type_name("")->check([](const std::string& text) {
    return text.empty() ? "it is empty" : "";
  });
}

// CLI::Range would let NaN pass.
std::string CheckInterval(const std::string& text) {
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end == '\0' && seconds >= kMinInterval && seconds <= kMaxInterval) return "";
  return fmt::format("give seconds, from {} to {}", kMinInterval, kMaxInterval);
}

std::string SizeInBytes(const std::string& text) try {
  if (const uint64_t bytes = ParseSize(text)) return std::to_string(bytes);
  throw CLI::ValidationError("give at least one byte");
} catch (const Failure& failure) {
  throw CLI::ValidationError(failure.what());
}

// A percentage stays one, since only the command knows its device.
std::string SizeOrPercentage(const std::string& text) try {
  if (ParseSize(text, kMaxBytes) == 0) throw CLI::ValidationError("give more than 0");
  const size_t percent = text.find('%');
  return percent == std::string::npos ? SizeInBytes(text)
                                      : fmt::format("{}%", Trim(text.substr(0, percent)));
} catch (const Failure& failure) {
  throw CLI::ValidationError(failure.what());
}

void JsonOption(CLI::App& app, Arguments& args) {
  app.add_flag("--json", args.json, "Print an array of objects, with sizes in bytes");
}

void ShareOption(CLI::App& app, Arguments& args) {
  AddText(app, "NAME", args.share, "The share; another user's is USER/NAME")->required();
}

void PushOptions(CLI::App& app, Arguments& args) {
  AddText(app, "FILE", args.file, "A .safetensors file becomes its tensors; any other, bytes")
      ->required();
  AddText(app, "NAME", args.share, "The share's name")->required();
  AddText(app, "--bank", args.bank, "A bank's name or number")->type_name("BANK");
  app.add_flag("--replace", args.publish.replace, "Take the name from an earlier version");
  app.add_flag("--public", args.publish.is_public, "Let other users read it");
}

void PullOptions(CLI::App& app, Arguments& args) {
  ShareOption(app, args);
  AddText(app, "FILE", args.file, "A .safetensors file gets the tensors; any other, bytes")
      ->required();
}

void TrimOptions(CLI::App& app, Arguments& args) {
  AddText(app, "BANK", args.bank, "A bank's name or number; by default every bank");
}

void ResizeOptions(CLI::App& app, Arguments& args) {
  AddText(app, "BANK", args.bank, "A bank's name or number")->required();
  AddText(app, "SIZE", args.size, "Such as 24GiB or 50%")->required();
}

void BenchOptions(CLI::App& app, Arguments& args) {
  JsonOption(app, args);
  AddText(app, "--bank", args.bank, "A bank's name or number; by default every bank")
      ->type_name("BANK");
  app.add_option("--size", args.tensor_bytes, "Of each tensor, such as 16KiB")
      ->type_name("SIZE")
      ->transform(SizeInBytes);
  app.add_option("--batch-size", args.batch_size, "How many tensors move as one transfer")
      ->type_name("N")
      ->check(CLI::Range(uint64_t{1}, kMaxBatchSize).description(""));
}

void TopOptions(CLI::App& app, Arguments& args) {
  app.add_flag("--json", args.json, "Print each frame as an array, on one line");
  app.add_option("--interval", args.interval_seconds, "Between frames; by default 1")
      ->type_name("SECONDS")
      ->check(CheckInterval);
  app.add_option("--count", args.frame_count, "Print this many frames and exit; 0 is no end")
      ->type_name("N")
      ->check(CLI::Range(int64_t{0}, INT64_MAX).description(""));
}

void CommandOption(CLI::App& app, Arguments& args) {
  app.add_option("COMMAND", args.command, "What to run, after --")->type_name("");
}

void RunOptions(CLI::App& app, Arguments& args) {
  app.add_option("--bank", args.bank_specs, "A bank, such as name=ram,kind=host,size=4GiB")
      ->type_name("SPEC")
      ->allow_extra_args(false);
  CommandOption(app, args);
}

void FitOptions(CLI::App& app, Arguments& args) {
  app.add_option("--memory", args.memory, "Such as 24GiB or 50%; by default what is free")
      ->type_name("SIZE")
      ->transform(SizeOrPercentage);
  CommandOption(app, args);
}

void CompletionOptions(CLI::App& app, Arguments& args) {
  AddText(app, "SHELL", args.shell, "bash, zsh or fish")
      ->required()
      ->check(CLI::IsMember(kShells).description(""));
}

// Runs a verb that needs a connection. Only those that move data connect as more than observers.
template <void (*kVerb)(Client&, const Arguments&), uint32_t kFlags = MTIER_OBSERVER>
int Connected(const Arguments& args) {
  Client client = Connect(args.socket, kFlags);
  try {
    kVerb(client, args);
    return 0;
  } catch (const Error& error) {
    if (error.status() != MTIER_UNAVAILABLE) throw;
    // If the daemon answers, it was an agent that did not, so the exit status is not kNoDaemon.
    client.Daemon();
    throw std::runtime_error(error.what());
  }
}

struct Verb {
  const char* name;
  const char* help;
  void (*add_options)(CLI::App&, Arguments&);
  int (*run)(const Arguments&);
};

// The first is the default.
constexpr Verb kVerbs[] = {
    {"status", "The daemon, and how full each bank is (the default)", JsonOption,
     Connected<ShowStatus>},
    {"banks", "Each bank's figures, and what it runs on", JsonOption, Connected<ShowBanks>},
    {"clients", "Who holds what", JsonOption, Connected<ShowClients>},
    {"shares", "The shares that you may see", JsonOption, Connected<ShowShares>},
    {"push", "Publish a file as a share", PushOptions, Connected<Push, 0>},
    {"pull", "Write a share to a file", PullOptions, Connected<Pull, 0>},
    {"rm", "Remove a share; its readers keep what they hold", ShareOption, Connected<RemoveShare>},
    {"trim", "Ask clients for their cached segments", TrimOptions, Connected<TrimCaches>},
    {"resize", "Change a bank's capacity until a reload or restart", ResizeOptions,
     Connected<ResizeBank>},
    {"reload", "Have the daemon read its configuration again", nullptr, Connected<Reload>},
    {"bench", "Measure what each bank delivers on this node", BenchOptions, Connected<Bench, 0>},
    {"top", "Live usage and transfer rates, by bank and client", TopOptions, Top},
    {"doctor", "Check the daemon and this machine, with remedies", JsonOption, Doctor},
    {"run", "Run a command against a private daemon", RunOptions, RunWithDaemon},
    {"fit", "Run a training command within a budget of memory", FitOptions, RunFitted},
    {"completion", "Print a shell's completion script", CompletionOptions, PrintCompletionScript},
};

void Declare(CLI::App& app, Arguments& args) {
  const auto add_options = [&](CLI::App& to, const Verb& verb) {
    AddText(to, "--socket", args.socket, "The daemon's socket")->type_name("PATH");
    if (verb.add_options != nullptr) verb.add_options(to, args);
  };
  app.get_formatter()->column_width(kHelpIndent);
  add_options(app, kVerbs[0]);
  for (const Verb& verb : kVerbs) add_options(*app.add_subcommand(verb.name, verb.help), verb);
  app.require_subcommand(0, 1);
  app.set_version_flag("--version", fmt::format("mtierctl {}", mtier_version()));
  app.footer(
      "Exit status: 0 done, 1 failed, 2 wrong usage, 3 no daemon.\n"
      "For run and fit, it is the command's.");
  app.failure_message([](const CLI::App*, const CLI::Error& error) {
    return fmt::format("mtierctl: {}\nSee mtierctl --help.\n", Printable(error.what()));
  });
}

const Verb& Parse(CLI::App& app, Arguments& args, int argc, char** argv) {
  // A command after "--" is kept from the parser, which would unquote and split it.
  char** const end = argv + argc;
  char** const dashes = std::find(argv, end, std::string_view("--"));
  try {
    app.parse(static_cast<int>(dashes - argv), argv);
  } catch (const CLI::RequiredError&) {
    if (dashes == end) throw;
  }
  if (const bool fit = app.got_subcommand("fit"); fit || app.got_subcommand("run")) {
    // With words before the "--" too, we could not tell whether it belongs to the command.
    if (dashes == end ? args.command.empty() : !args.command.empty() || dashes + 1 == end) {
      throw CLI::ValidationError(fmt::format("a command is run as: mtierctl {} -- COMMAND",
                                             fit ? "fit [--memory SIZE]" : "run [--bank SPEC]..."));
    }
    if (dashes != end) args.command.assign(dashes + 1, end);
  } else if (dashes != end) {
    app.parse(argc, argv);  // for a name that starts with a dash
  }
  for (const Verb& verb : kVerbs) {
    if (!app.got_subcommand(verb.name)) continue;
    if (!args.json || app.get_subcommand(verb.name)->get_option_no_throw("--json")) return verb;
    throw CLI::ValidationError(fmt::format("{} has no --json", verb.name));
  }
  return kVerbs[0];
}

int Main(int argc, char** argv) {
  CLI::App app("Shows and manages mtierd's banks and shares.", "mtierctl");
  Arguments args;
  Declare(app, args);
  if (argc > 1 && argv[1] == std::string_view("__complete")) {
    Complete(app, {argv + 2, argv + argc});
    return 0;
  }
  try {
    return Parse(app, args, argc, argv).run(args);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }
}

}  // namespace

Client Connect(const std::string& socket, uint32_t flags, std::chrono::milliseconds timeout) {
  mtier_connect_options options = MTIER_CONNECT_OPTIONS_INIT;
  options.flags = flags;
  if (!socket.empty()) options.socket = socket.c_str();
  if (Environment("MTIER_TIMEOUT").empty()) options.timeout_ms = timeout.count();
  return Client(options);
}

}  // namespace mtier::ctl

int main(int argc, char** argv) try {
  const int status = mtier::ctl::Main(argc, argv);
  mtier::ctl::Flush();
  return status;
} catch (const std::exception& error) {
  std::fprintf(stderr, "mtierctl: %s\n", error.what());
  const auto* known = dynamic_cast<const mtier::Error*>(&error);
  const bool no_daemon = known != nullptr && known->status() == MTIER_UNAVAILABLE;
  return no_daemon ? mtier::ctl::kNoDaemon : mtier::ctl::kFailed;
}
