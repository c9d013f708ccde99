// Shell completion. The scripts only quote: they ask `mtierctl __complete WORD...` what may stand
// in place of the last word, so they cannot fall behind the commands.
#pragma once

#include <CLI/App.hpp>
#include <string>
#include <vector>

namespace mtier::ctl {

inline const std::vector<std::string> kShells = {"bash", "zsh", "fish"};

/// `words` follow the program's name, and the last is the one being typed. Prints "words", "files"
/// or "commands". After "words" comes a line for each, unquoted, with a tab and its help if any.
void Complete(const CLI::App& app, std::vector<std::string> words);

}  // namespace mtier::ctl
