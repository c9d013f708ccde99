// mtierctl: a table of verbs, and the parsing of their arguments.
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <charconv>

#include "client/ctl/admin.h"
#include "client/ctl/bench.h"
#include "client/ctl/completion/completion.h"
#include "client/ctl/display.h"
#include "client/ctl/doctor/doctor.h"
#include "client/ctl/exit_status.h"
#include "client/ctl/listings.h"
#include "client/ctl/pull.h"
#include "client/ctl/push.h"
#include "client/ctl/run.h"
#include "client/ctl/top/top.h"
#include "common/failure.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

// So that --help fits in 80 columns.
constexpr size_t kHelpIndent = 22;

struct Options {
  std::string socket, file, name, bank, size, shell;
  bool json = false;
  PublishOptions publish;
  TopOptions top;
  std::optional<uint64_t> tensor_bytes, batch_size;
  std::vector<std::string> banks, command;

  BankRef Bank() const { return bank.empty() ? BankRef() : BankRef(bank); }
};

// An unset shell variable must not mean the system's daemon, or every bank.
CLI::Option* Word(CLI::App& app, const char* name, std::string& value, const char* help) {
  return app.add_option(name, value, help)->type_name("")->check([](const std::string& word) {
    return word.empty() ? "it is empty" : "";
  });
}

void TakeSocket(CLI::App& app, Options& o) {
  Word(app, "--socket", o.socket, "The daemon's socket")->type_name("PATH");
}

void TakeJson(CLI::App& app, Options& o) {
  app.add_flag("--json", o.json, "Print an array of objects, with sizes in bytes");
}

void TakeShare(CLI::App& app, Options& o) {
  Word(app, "NAME", o.name, "The share; another user's is USER/NAME")->required();
}

void TakePush(CLI::App& app, Options& o) {
  Word(app, "FILE", o.file, "A .safetensors file becomes its tensors; any other, bytes")
      ->required();
  Word(app, "NAME", o.name, "The share's name")->required();
  Word(app, "--bank", o.bank, "A bank's name or number")->type_name("BANK");
  app.add_flag("--replace", o.publish.replace, "Take the name from an earlier version");
  app.add_flag("--public", o.publish.is_public, "Let other users read it");
}

void TakePull(CLI::App& app, Options& o) {
  TakeShare(app, o);
  Word(app, "FILE", o.file, "A .safetensors file gets the tensors; any other, bytes")->required();
}

void TakeTrim(CLI::App& app, Options& o) {
  Word(app, "BANK", o.bank, "A bank's name or number; by default every bank");
}

void TakeResize(CLI::App& app, Options& o) {
  Word(app, "BANK", o.bank, "A bank's name or number")->required();
  Word(app, "SIZE", o.size, "Such as 24GiB or 50%")->required();
}

uint64_t TensorBytes(const std::string& text) {
  try {
    if (const uint64_t bytes = ParseSize(text)) return bytes;
  } catch (const Failure& failure) {
    throw CLI::ValidationError("--size", failure.what());
  }
  throw CLI::ValidationError("--size", "give at least one byte");
}

void TakeBench(CLI::App& app, Options& o) {
  TakeJson(app, o);
  Word(app, "--bank", o.bank, "A bank's name or number; by default every bank")->type_name("BANK");
  app.add_option_function<std::string>(
         "--size", [&o](const std::string& text) { o.tensor_bytes = TensorBytes(text); },
         "Of each tensor, such as 16KiB")
      ->type_name("SIZE");
  app.add_option("--batch-size", o.batch_size, "How many tensors move as one transfer")
      ->type_name("N")
      ->check(CLI::Range(uint64_t{1}, kMaxBatchSize).description(""));
}

void TakeRun(CLI::App& app, Options& o) {
  app.add_option("--bank", o.banks, "A bank, such as name=ram,kind=host,size=4GiB")
      ->type_name("SPEC")
      ->allow_extra_args(false);
  app.add_option("COMMAND", o.command, "What to run, after --")->type_name("");
}

double Interval(const std::string& text) {
  double seconds = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, seconds).ptr != end ||
      seconds != std::clamp(seconds, kLeastInterval, kMostInterval)) {
    throw CLI::ValidationError(
        "--interval", fmt::format("give seconds, from {} to {}", kLeastInterval, kMostInterval));
  }
  return seconds;
}

void TakeTop(CLI::App& app, Options& o) {
  app.add_flag("--json", o.json, "Print each frame as an array, on one line");
  app.add_option_function<std::string>(
         "--interval", [&o](const std::string& text) { o.top.interval_seconds = Interval(text); },
         "Between frames; by default 1")
      ->type_name("SECONDS");
  app.add_option("--count", o.top.count, "Print this many frames and exit; 0 is no end")
      ->type_name("N")
      ->check(CLI::Range(int64_t{0}, INT64_MAX).description(""));
}

void TakeShell(CLI::App& app, Options& o) {
  Word(app, "SHELL", o.shell, "bash, zsh or fish")
      ->required()
      ->check(CLI::IsMember(Shells()).description(""));
}

struct Verb {
  const char* name;
  const char* help;
  void (*take)(CLI::App&, Options&);
  uint32_t connect_flags;
  void (*act)(Client&, const Options&);
};

// The first is the default.
constexpr Verb kVerbs[] = {
    {"status", "The daemon, and how full each bank is (the default)", TakeJson, MTIER_OBSERVER,
     [](Client& c, const Options& o) { ShowStatus(c, o.json); }},
    {"banks", "Each bank's figures, and what it runs on", TakeJson, MTIER_OBSERVER,
     [](Client& c, const Options& o) { ShowBanks(c, o.json); }},
    {"clients", "Who holds what", TakeJson, MTIER_OBSERVER,
     [](Client& c, const Options& o) { ShowClients(c, o.json); }},
    {"shares", "The shares that you may see", TakeJson, MTIER_OBSERVER,
     [](Client& c, const Options& o) { ShowShares(c, o.json); }},
    {"push", "Publish a file as a share", TakePush, 0,
     [](Client& c, const Options& o) { Push(c, o.file, o.name, o.Bank(), o.publish); }},
    {"pull", "Write a share to a file", TakePull, 0,
     [](Client& c, const Options& o) { Pull(c, o.name, o.file); }},
    {"rm", "Remove a share; its readers keep what they hold", TakeShare, MTIER_OBSERVER,
     [](Client& c, const Options& o) { RemoveShare(c, o.name); }},
    {"trim", "Ask clients for their cached segments", TakeTrim, MTIER_OBSERVER,
     [](Client& c, const Options& o) { TrimCaches(c, o.Bank()); }},
    {"resize", "Change a bank's capacity until a reload or restart", TakeResize, MTIER_OBSERVER,
     [](Client& c, const Options& o) { ResizeBank(c, o.Bank(), o.size); }},
    {"reload", "Have the daemon read its configuration again", [](CLI::App&, Options&) {},
     MTIER_OBSERVER, [](Client& c, const Options&) { Reload(c); }},
    {"bench", "Measure what each bank delivers on this node", TakeBench, 0,
     [](Client& c, const Options& o) {
       Bench(c, {o.Bank(), o.tensor_bytes, o.batch_size, o.json});
     }},
};

// One that connects for itself, if at all, and returns the exit status.
struct FreeVerb {
  const char* name;
  const char* help;
  void (*take)(CLI::App&, Options&);
  int (*act)(const Options&);
};

constexpr FreeVerb kFreeVerbs[] = {
    {"top", "Live usage and transfer rates, by bank and client", TakeTop,
     [](const Options& o) { return Top(o.socket, o.top, o.json); }},
    {"doctor", "Check the daemon and this machine, with remedies", TakeJson,
     [](const Options& o) { return Doctor(o.socket, o.json); }},
    {"run", "Run a command against a private daemon", TakeRun,
     [](const Options& o) { return RunWithDaemon(o.command, o.banks, o.socket); }},
    {"completion", "Print a shell's completion script", TakeShell,
     [](const Options& o) {
       PrintCompletionScript(o.shell);
       return 0;
     }},
};

void Declare(CLI::App& app, Options& options) {
  app.get_formatter()->column_width(kHelpIndent);
  TakeSocket(app, options);
  TakeJson(app, options);
  const auto add = [&](const char* name, const char* help, void (*take)(CLI::App&, Options&)) {
    CLI::App& verb = *app.add_subcommand(name, help);
    TakeSocket(verb, options);
    take(verb, options);
  };
  for (const Verb& verb : kVerbs) add(verb.name, verb.help, verb.take);
  for (const FreeVerb& verb : kFreeVerbs) add(verb.name, verb.help, verb.take);
  app.require_subcommand(0, 1);
  app.set_version_flag("--version", fmt::format("mtierctl {}", mtier_version()));
  app.footer(
      "Exit status: 0 done, 1 failed, 2 wrong usage, 3 no daemon.\nFor run, it is the command's.");
  app.failure_message([](const CLI::App*, const CLI::Error& error) {
    return fmt::format("mtierctl: {}\nSee mtierctl --help.\n", Printable(error.what()));
  });
}

Grammar Parameters(const CLI::App& app) {
  Grammar grammar{app.get_name(), app.get_description()};
  for (const CLI::Option* option : app.get_options()) {
    const std::string name = option->get_name();
    if (option->get_positional()) {
      grammar.positionals.push_back({name, name});
    } else {
      const bool flag = option->get_items_expected_max() == 0;
      grammar.options.push_back(
          {name, flag ? "" : option->get_type_name(), option->get_description()});
    }
  }
  return grammar;
}

Grammar GrammarOf(const CLI::App& app) {
  Grammar grammar = Parameters(app);
  for (const CLI::App* verb : app.get_subcommands({})) grammar.verbs.push_back(Parameters(*verb));
  return grammar;
}

void Parse(CLI::App& app, Options& options, int argc, char** argv) {
  // A command after "--" is kept from the parser, which would unquote and split it.
  char** const end = argv + argc;
  char** const dashes = std::find(argv, end, std::string_view("--"));
  try {
    app.parse(static_cast<int>(dashes - argv), argv);
  } catch (const CLI::RequiredError&) {
    if (dashes == end) throw;
  }
  const bool runs = app.got_subcommand("run");
  if (!runs && dashes != end) app.parse(argc, argv);  // for a name that starts with a dash
  for (const CLI::App* verb : app.get_subcommands()) {
    if (!options.json || verb->get_option_no_throw("--json") != nullptr) continue;
    throw CLI::ValidationError(verb->get_name() + " has no --json");
  }
  if (!runs) return;
  // Whether a "--" within the command is meant for it cannot be told.
  const bool divided = dashes != end && !options.command.empty();
  if (dashes != end) options.command.assign(dashes + 1, end);
  if (divided || options.command.empty()) {
    throw CLI::ValidationError("a command is run as: mtierctl run [--bank SPEC]... -- COMMAND");
  }
}

void Act(const Verb& verb, Client& client, const Options& options) {
  try {
    verb.act(client, options);
  } catch (const Error& error) {
    if (error.status() != MTIER_UNAVAILABLE) throw;
    // If the daemon answers, it was an agent that did not, and the exit status must not blame it.
    client.Daemon();
    throw std::runtime_error(error.what());
  }
}

int Main(int argc, char** argv) {
  CLI::App app("Shows and manages mtierd's banks and shares.", "mtierctl");
  Options options;
  Declare(app, options);
  if (argc > 1 && argv[1] == std::string_view(kCompleteVerb)) {
    Complete(GrammarOf(app), {argv + 2, argv + argc});
    return 0;
  }
  try {
    Parse(app, options, argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }
  for (const FreeVerb& verb : kFreeVerbs) {
    if (app.got_subcommand(verb.name)) return verb.act(options);
  }

  const Verb* chosen = std::begin(kVerbs);
  for (const Verb& verb : kVerbs) {
    if (app.got_subcommand(verb.name)) chosen = &verb;
  }
  mtier_connect_options connect = MTIER_CONNECT_OPTIONS_INIT;
  connect.flags = chosen->connect_flags;
  if (!options.socket.empty()) connect.socket = options.socket.c_str();
  Client client(connect);
  Act(*chosen, client, options);
  return 0;
}

}  // namespace
}  // namespace mtier::ctl

int main(int argc, char** argv) {
  try {
    const int status = mtier::ctl::Main(argc, argv);
    mtier::ctl::Flush();
    return status;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "mtierctl: %s\n", error.what());
    const auto* known = dynamic_cast<const mtier::Error*>(&error);
    const bool no_daemon = known != nullptr && known->status() == MTIER_UNAVAILABLE;
    return no_daemon ? mtier::ctl::kNoDaemon : mtier::ctl::kFailed;
  }
}
