// Shell completion. The scripts only quote: they ask `mtierctl __complete WORD...` what may stand
// in place of the last word, so they cannot fall behind the commands.
//
// The answer's first line is "words", "files" or "commands". After "words" comes a line for each,
// unquoted, with a tab and its help if it has any.
#pragma once

#include <string>
#include <vector>

namespace mtier::ctl {

inline constexpr const char* kCompleteVerb = "__complete";

/// A command line as --help describes it.
struct Grammar {
  struct Parameter {
    /// "--bank", or for a positional one "BANK".
    std::string name;
    /// "BANK"; empty for a flag.
    std::string value;
    std::string help;
  };
  std::string name, help;
  std::vector<Parameter> options, positionals;
  std::vector<Grammar> verbs;
};

std::vector<std::string> Shells();
void PrintCompletionScript(const std::string& shell);

/// `words` follow the program's name, and the last is the one being typed.
void Complete(const Grammar& grammar, std::vector<std::string> words);

}  // namespace mtier::ctl
