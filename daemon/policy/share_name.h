// What may name a share. A name is exact, and is only ever a key: never a path.
#pragma once

#include <string>
#include <string_view>

namespace mtier::daemon {

/// Throws Failure with the reason unless a share may be published as `name`.
void CheckShareName(std::string_view name);

struct ShareName {
  std::string user;  // empty for the caller
  std::string name;
};

/// Reads NAME or USER/NAME. Throws Failure if no share could be meant.
ShareName ParseShareName(std::string_view text);

}  // namespace mtier::daemon
