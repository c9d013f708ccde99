// The safetensors format: a header's length in 8 little-endian bytes, the header in JSON, and then
// the tensors' bytes, which fill the rest of the file.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "client/ctl/input_file.h"
#include "client/ctl/layout.h"

namespace mtier::ctl {

bool IsSafetensorsName(std::string_view path);

/// Checks all that the header says against the file. The tensors' offsets in a block are left 0.
std::pair<Manifest, Layout> ReadSafetensors(const InputFile& file);

/// The bytes before the first tensor, and the rest of the file. Refuses, in the name of `share`,
/// what the format cannot hold.
std::pair<std::string, Layout> PlanSafetensors(const Manifest& manifest, std::string_view share);

}  // namespace mtier::ctl
