#pragma once

#include <string>

#include "mtier/mtier.hpp"

namespace mtier::ctl {

/// Writes a share's tensors to a .safetensors file, or its plain bytes to any other.
void Pull(Client& client, const std::string& name, const std::string& path);

}  // namespace mtier::ctl
