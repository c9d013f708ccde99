#include "common/text.h"

#include <fmt/core.h>

#include <array>
#include <bit>
#include <cstdlib>

namespace mtier {
namespace {

constexpr size_t kMaxQuotedBytes = 300;

struct Character {
  char32_t value = 0;
  size_t length = 0;  // 0 where the text is not UTF-8
};

bool IsContinuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) == 0x80; }

Character Decode(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length == 0) return {lead, 1};
  if (length == 1 || length > 4 || length > text.size()) return {};
  char32_t value = lead & (0x7FU >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if (!IsContinuation(byte)) return {};
    value = value << 6 | (static_cast<unsigned char>(byte) & 0x3FU);
  }
  constexpr std::array<char32_t, 5> kLeast = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = value >= 0xD800 && value <= 0xDFFF;
  if (value < kLeast.at(length) || value > 0x10FFFF || surrogate) return {};
  return {value, length};
}

bool MovesText(char32_t value) {
  return (value >= 0x7F && value <= 0x9F) || (value >= 0x2028 && value <= 0x202E) ||
         (value >= 0x2066 && value <= 0x2069) || value < 0x20;
}

}  // namespace

std::string_view Trim(std::string_view text) {
  size_t before = 0;
  do {
    before = text.size();
    for (const std::string_view space : {" ", "\t", "\r", "\n", "\xC2\xA0", "\xE2\x80\xAF"}) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  } while (text.size() != before);
  return text;
}

std::string Lower(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lower;
}

std::string ValidUtf8(std::string_view text) {
  std::string valid;
  while (!text.empty()) {
    const size_t length = Decode(text).length;
    valid += length == 0 ? "\xEF\xBF\xBD" : text.substr(0, length);
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return valid;
}

std::string Printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const auto [value, length] = Decode(text);
    if (length == 0 || (length == 1 && MovesText(value))) {
      shown += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    } else if (MovesText(value)) {
      shown += fmt::format("\\u{:04x}", static_cast<unsigned>(value));
    } else {
      shown += text.substr(0, length);
    }
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return shown;
}

std::string Quote(std::string_view text) {
  const std::string_view start = Prefix(text, kMaxQuotedBytes);
  return fmt::format("\"{}{}\"", Printable(start), start.size() < text.size() ? "..." : "");
}

std::string_view Prefix(std::string_view text, size_t limit) {
  if (text.size() <= limit) return text;
  for (int step = 0; step < 3 && limit > 0 && IsContinuation(text[limit]); ++step) --limit;
  return text.substr(0, limit);
}

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace mtier
