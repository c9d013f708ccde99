// What standard output can show, and text measured in a terminal's cells.
#pragma once

#include <termios.h>

#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace mtier::ctl {

inline constexpr size_t kUnlimited = std::numeric_limits<size_t>::max();

struct TerminalSize {
  size_t columns = kUnlimited;
  size_t rows = kUnlimited;
};

/// Unlimited unless `fd` is a terminal.
TerminalSize SizeOfTerminal(int fd);

/// Whether `fd` is a terminal that understands escape codes.
bool TakesEscapes(int fd);

/// The values are those of the escape codes.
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

/// The whole terminal, taken over and given back. It uses only what every terminal since the VT100
/// knows, because a wheel cannot count on a terminfo database.
class Screen {
 public:
  /// Whether standard output is such a terminal, with this process in its foreground.
  static bool Available();

  Screen() = default;
  Screen(const Screen&) = delete;
  Screen& operator=(const Screen&) = delete;
  ~Screen() { Leave(); }

  /// Takes the terminal over, and draws a line on each row. In the background it does nothing.
  void Draw(const std::vector<std::string>& lines);
  /// Puts the terminal back as it was, until the next Draw.
  void Leave();

  bool entered() const { return saved_.has_value(); }

 private:
  std::optional<termios> saved_;
};

}  // namespace mtier::ctl
