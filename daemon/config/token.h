#pragma once

#include <string>

#include "daemon/config/settings.h"

namespace mtier::daemon {

/// The secret that an agent and its nodes share: the text of the file that `token_file` names,
/// less a byte order mark and the white space around it. Throws Failure, naming the setting,
/// also if the file's mode lets every user read or write it.
std::string ReadToken(const Setting& token_file);

/// The `encrypt` key of an agent or a dpu bank. Throws Failure.
bool ReadEncrypt(const Table& table);

}  // namespace mtier::daemon
