// What standard output can show, and text measured in a terminal's cells.
#pragma once

#include <cstddef>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

namespace mtier::ctl {

inline constexpr size_t kUnlimited = std::numeric_limits<size_t>::max();

struct Extent {
  size_t columns = kUnlimited;
  size_t rows = kUnlimited;
};

/// Unlimited unless `fd` is a terminal.
Extent ExtentOf(int fd);

/// Whether `fd` is a terminal that understands escape codes.
bool TakesEscapes(int fd);

/// The values are the terminal's own.
enum class Style { kPlain = 0, kBold = 1, kRed = 31, kGreen = 32, kYellow = 33, kCyan = 36 };

/// `text` in that style if standard output takes colour, and else as it is.
std::string Paint(Style style, std::string_view text);

/// These three take Printable text.
size_t Width(std::string_view text);
/// Ends in "..." if it had to be cut.
std::string Cut(std::string_view text, size_t width);
/// Breaks at spaces only, so that a path stays whole.
std::vector<std::string> Wrap(std::string_view text, size_t width);

/// Throws if standard output does not take what has been printed.
void Flush();

}  // namespace mtier::ctl
