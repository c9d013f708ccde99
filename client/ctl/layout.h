#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "mtier/mtier.hpp"

namespace mtier::ctl {

/// The one tensor of a share made from a plain file.
inline constexpr const char* kPlainName = "data";
inline constexpr const char* kPlainDtype = "uint8";

/// Where a manifest's tensors lie in a file: row-major, and with no gaps between them.
struct Layout {
  struct Place {
    size_t tensor;  // in the manifest
    uint64_t offset;
  };
  std::vector<Place> places;  // in the file's order
  uint64_t data_start = 0;
  uint64_t file_bytes = 0;
};

}  // namespace mtier::ctl
