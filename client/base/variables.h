// Tuning from the environment. Each gives `unset` for a variable that is unset or blank, and throws
// Failure, naming it, for one that is wrong.
#pragma once

#include <cstdint>

namespace mtier::client {

unsigned CountVariable(const char* name, unsigned unset, unsigned most);
uint64_t SizeVariable(const char* name, uint64_t unset, uint64_t least, uint64_t most);
/// False if unset.
bool SwitchVariable(const char* name);

}  // namespace mtier::client
