#pragma once

#include <string>

#include "mtier/mtier.hpp"

namespace mtier::ctl {

/// Publishes a .safetensors file as its tensors, and any other as one tensor of bytes.
void Push(Client& client, const std::string& path, const std::string& name, const BankRef& bank,
          const PublishOptions& options);

}  // namespace mtier::ctl
