// Random numbers from the kernel, fit for keys.
#pragma once

#include <cstdint>
#include <string>

namespace mtier {

/// `count` is at most 256.
std::string RandomBytes(size_t count);

/// Never 0.
uint64_t RandomId();

}  // namespace mtier
