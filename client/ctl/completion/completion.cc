#include "client/ctl/completion/completion.h"

#include <fmt/core.h>

#include <algorithm>

#include "client/ctl/verbs.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

// Somebody is waiting at a prompt.
constexpr std::chrono::seconds kCompletionTimeout{2};

// In the order of kShells.
constexpr std::string_view kScripts[] = {
#include "bash_completion.inc"
    ,
#include "zsh_completion.inc"
    ,
#include "fish_completion.inc"
};

// What the words so far have said.
struct ParseState {
  const CLI::App* verb;
  /// The option whose value comes next.
  const CLI::Option* option = nullptr;
  size_t positionals = 0;
  bool past_dashes = false;
  std::string socket;
};

const CLI::Option* OptionWithValue(const CLI::App& verb, const std::string& name) {
  const CLI::Option* option = name.starts_with("--") ? verb.get_option_no_throw(name) : nullptr;
  return option != nullptr && option->get_items_expected_max() > 0 ? option : nullptr;
}

// Removes "--option=" from the start of `word`, and returns it.
std::string StripOption(ParseState& at, std::string& word) {
  const size_t equals = word.find('=');
  if (at.option != nullptr || at.past_dashes || equals == std::string::npos) return "";
  at.option = OptionWithValue(*at.verb, word.substr(0, equals));
  if (at.option == nullptr) return "";
  word.erase(0, equals + 1);
  return at.option->get_name() + "=";
}

void Advance(ParseState& at, std::string word) {
  StripOption(at, word);
  const auto verbs =
      at.verb->get_subcommands([&](const CLI::App* verb) { return verb->get_name() == word; });
  if (const CLI::Option* option = std::exchange(at.option, nullptr)) {
    if (word.starts_with("~/")) word.replace(0, 1, Environment("HOME"));
    if (option->get_name() == "--socket") at.socket = word;
  } else if (!at.past_dashes && word.starts_with('-')) {
    at.past_dashes = word == "--";
    at.option = OptionWithValue(*at.verb, word);
  } else if (!verbs.empty()) {
    at.verb = verbs.front();
  } else {
    ++at.positionals;
  }
}

// What may stand for a placeholder of --help, such as BANK.
std::vector<std::string> Candidates(const std::string& placeholder, const std::string& socket) try {
  if (placeholder == "SHELL") return kShells;
  if (placeholder != "BANK" && placeholder != "NAME") return {};
  const Client client = Connect(socket, MTIER_OBSERVER, kCompletionTimeout);
  const auto names = [](const auto& records) {
    std::vector<std::string> printable;
    for (const auto& record : records) {
      if (Printable(record.name) == record.name) printable.push_back(record.name);
    }
    return printable;
  };
  return placeholder == "BANK" ? names(client.Banks()) : names(client.Shares());
} catch (const Error&) {
  return {};  // an error message would garble the prompt
}

// Options or verbs, with their help.
void Offer(const auto& choices) {
  fmt::print("words\n");
  for (const auto* one : choices) fmt::print("{}\t{}\n", one->get_name(), one->get_description());
}

}  // namespace

int PrintCompletionScript(const Arguments& args) {
  const std::string_view text = kScripts[std::ranges::find(kShells, args.shell) - kShells.begin()];
  fmt::print("{}", text.substr(text.find('\n') + 1));  // without the #line that embedding adds
  return 0;
}

void Complete(const CLI::App& app, std::vector<std::string> words) {
  std::string typed = words.empty() ? "" : words.back();
  if (!words.empty()) words.pop_back();
  ParseState at{&app};
  for (const std::string& word : words) Advance(at, word);
  const std::string prefix = StripOption(at, typed);

  const auto positionals = at.verb->get_options(&CLI::Option::get_positional);
  std::string placeholder;
  if (at.option != nullptr) {
    placeholder = at.option->get_type_name();
  } else if (!at.past_dashes && typed.starts_with('-')) {
    return Offer(at.verb->get_options(&CLI::Option::nonpositional));
  } else if (at.verb == &app) {
    return Offer(app.get_subcommands({}));
  } else if (at.positionals < positionals.size()) {
    placeholder = positionals[at.positionals]->get_name();
  } else if (at.verb->get_option_no_throw("COMMAND") != nullptr) {
    placeholder = "FILE";
  }

  if (placeholder == "FILE" || placeholder == "PATH") return fmt::print("files\n");
  if (placeholder == "COMMAND") return fmt::print("commands\n");
  fmt::print("words\n");
  for (const std::string& name : Candidates(placeholder, at.socket)) {
    // Anywhere else, a name that starts with a dash would be taken for an option.
    if (!name.starts_with('-') || at.past_dashes || !prefix.empty()) {
      fmt::print("{}{}\n", prefix, name);
    }
  }
}

}  // namespace mtier::ctl
