#include "common/gpu_uuid.h"

#include <fmt/core.h>

#include <charconv>

#include "common/text.h"

namespace mtier {

std::string FormatGpuUuid(std::string_view bytes) {
  std::string text = "GPU";
  for (size_t i = 0; i < bytes.size(); ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += fmt::format("{:02x}", static_cast<unsigned char>(bytes[i]));
  }
  return text;
}

std::optional<std::string> ParseGpuUuid(std::string_view text) {
  std::string digits = Lower(Trim(text));
  if (digits.starts_with("gpu-") || digits.starts_with("mig-")) digits.erase(0, 4);
  std::erase(digits, '-');
  if (digits.size() != 2 * kGpuUuidBytes) return std::nullopt;
  std::string bytes;
  for (size_t i = 0; i < digits.size(); i += 2) {
    unsigned char byte = 0;
    const char* pair = digits.data() + i;
    if (std::from_chars(pair, pair + 2, byte, 16).ptr != pair + 2) return std::nullopt;
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

}  // namespace mtier
