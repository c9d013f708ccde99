#pragma once

#include <functional>
#include <span>

#include "mtier/mtier.hpp"

namespace mtier::ctl {

/// Reads a tensor in bounded memory, whatever its strides. `sink` gets pieces in any order, each
/// with its offset among the tensor's row-major bytes. Items must have 1, 2, 4 or 8 bytes.
void ReadRowMajor(const Client& client, const Block& block, const Tensor& tensor,
                  const std::function<void(uint64_t, std::span<const std::byte>)>& sink);

}  // namespace mtier::ctl
