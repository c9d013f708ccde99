// From the kernel.
#pragma once

#include <cstdint>
#include <string>

namespace mtier {

std::string RandomBytes(size_t count);

/// Never 0.
uint64_t RandomId();

}  // namespace mtier
