#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "mtier/mtier.hpp"

namespace mtier::ctl {

/// Reads a block's tensors in row-major order, whatever their strides, in bounded memory.
class RowMajorReader {
 public:
  /// Told where a piece lies among the tensor's row-major bytes. Pieces come in any order.
  using Sink = std::function<void(uint64_t offset, std::span<const std::byte> piece)>;

  RowMajorReader(const Client& client, const Block& block) : client_(client), block_(block) {}

  /// Its item_bytes must be 1, 2, 4 or 8.
  void Read(const Tensor& tensor, const Sink& sink);

 private:
  const Client& client_;
  const Block& block_;
  std::vector<std::byte> as_stored_, reordered_;
};

}  // namespace mtier::ctl
