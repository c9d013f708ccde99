#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace mtier {

/// Ordinals differ between processes, so a GPU is named by its UUID: this many raw bytes.
inline constexpr size_t kGpuUuidBytes = 16;

/// "GPU-01234567-89ab-...", as nvidia-smi -L prints it.
std::string FormatGpuUuid(std::string_view bytes);

/// Reads that form, in any letter case, with or without "GPU-" or "MIG-".
std::optional<std::string> ParseGpuUuid(std::string_view text);

}  // namespace mtier
