// Users' text, made safe to show. Anything a user wrote passes through Printable or Quote before
// it reaches a terminal, a log or an error message.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace mtier {

inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

/// Drops ASCII white space and no-break spaces from both ends.
std::string_view Trim(std::string_view text);

/// Lower-cases ASCII letters, whatever the locale.
std::string Lower(std::string_view text);

/// Valid UTF-8: each byte that is not part of a character becomes U+FFFD.
std::string ValidUtf8(std::string_view text);

/// One line that a terminal only displays: controls, line and direction marks, and bytes that are
/// not UTF-8 become escapes such as \x1b.
std::string Printable(std::string_view text);

/// Printable, in double quotes, cut short if it is very long.
std::string Quote(std::string_view text);

/// At most `limit` bytes, not ending in the middle of a character.
std::string_view Prefix(std::string_view text, size_t limit);

/// The value of an environment variable, or "".
std::string Environment(const char* name);

}  // namespace mtier
