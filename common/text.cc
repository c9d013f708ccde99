#include "common/text.h"

#include <fmt/core.h>
#include <unistr.h>

#include <algorithm>
#include <cstdlib>

namespace mtier {
namespace {

constexpr size_t kMaxQuotedBytes = 300;

struct Character {
  char32_t value = 0;
  size_t length = 0;  // 0 where the text is not UTF-8
};

Character Decode(std::string_view text) {
  ucs4_t value = 0;
  const int length = u8_mbtoucr(&value, reinterpret_cast<const uint8_t*>(text.data()), text.size());
  return {value, length < 0 ? 0 : static_cast<size_t>(length)};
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
  size_t end = 0;
  for (size_t next = 0; next <= limit;
       next += std::max<size_t>(Decode(text.substr(next)).length, 1)) {
    end = next;
  }
  return text.substr(0, end);
}

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace mtier
