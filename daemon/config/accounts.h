// The machine's users and groups. A look-up may go to the network, so no lock is held around one.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace mtier::daemon {

/// By name or number. A number needs no entry, since users in containers often have none.
std::optional<uint32_t> LookUpUser(const std::string& text);
std::optional<uint32_t> LookUpGroup(const std::string& text);

/// Text that LookUpUser takes back to `uid`: the user's name, else the number.
std::string UserName(uint32_t uid);

}  // namespace mtier::daemon
