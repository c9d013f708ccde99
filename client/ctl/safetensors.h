// The safetensors format: a header's length in 8 little-endian bytes, the header in JSON, and then
// the tensors' bytes, which fill the rest of the file.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "client/ctl/input_file.h"
#include "mtier/mtier.hpp"

namespace mtier::ctl {

/// A file in any other format is one tensor, with this name and type.
inline constexpr const char* kPlainName = "data";
inline constexpr const char* kPlainDtype = "uint8";

/// Where a manifest's tensors lie in a file. They are row-major, with no gaps between them.
struct Layout {
  std::vector<size_t> order;  // indexes in the manifest, in the file's order
  uint64_t data_start = 0;
  uint64_t file_bytes = 0;
};

bool IsSafetensorsName(std::string_view path);

/// Checks all that the header says against the file. The tensors' offsets in a block are left 0.
std::pair<Manifest, Layout> ReadSafetensors(const InputFile& file);

/// Returns the bytes before the first tensor, and the layout of the rest. If the format cannot hold
/// the manifest, the error names `share`.
std::pair<std::string, Layout> PlanSafetensors(const Manifest& manifest, std::string_view share);

}  // namespace mtier::ctl
