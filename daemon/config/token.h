#pragma once

#include <string>

#include "daemon/config/settings.h"

namespace mtier::daemon {

/// The secret that an agent and its nodes share: the text of the file that `token_file` names,
/// less a byte order mark and the white space around it. Throws Failure, naming the setting.
std::string ReadToken(const Setting& token_file);

}  // namespace mtier::daemon
