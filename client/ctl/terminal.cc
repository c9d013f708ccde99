#include "client/ctl/terminal.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <clocale>
#include <cstdio>
#include <cwchar>
#include <stdexcept>

#include "common/text.h"

namespace mtier::ctl {
namespace {

constexpr TerminalSize kUsualSize = {80, 24};
constexpr std::string_view kEllipsis = "...";
// The second screen, no cursor, and no wrapping: a terminal may find an emoji wider than we do.
constexpr const char* kEnter = "\x1b[?1049h\x1b[?25l\x1b[?7l";
constexpr const char* kLeave = "\x1b[?7h\x1b[?25h\x1b[?1049l";

struct Character {
  size_t bytes, cells;
};

// By the C library's tables, which terminals use too. The text is UTF-8 in any locale.
Character FirstCharacter(std::string_view text) {
  if (static_cast<unsigned char>(text[0]) < 0x80) return {1, 1};
  static const auto utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const auto before = uselocale(utf8);
  wchar_t value = 0;
  std::mbstate_t state{};
  const size_t bytes = std::mbrtowc(&value, text.data(), text.size(), &state);
  const int cells = wcwidth(value);
  uselocale(before);
  if (bytes > text.size()) return {1, 1};
  // A character that is newer than the tables may well be wide.
  return {bytes, cells < 0 ? 2 : static_cast<size_t>(cells)};
}

}  // namespace

TerminalSize SizeOfTerminal(int fd) {
  winsize size{};
  if (ioctl(fd, TIOCGWINSZ, &size) != 0) return {};
  return size.ws_col > 0 && size.ws_row > 0 ? TerminalSize{size.ws_col, size.ws_row} : kUsualSize;
}

bool TakesEscapes(int fd) {
  const std::string term = Environment("TERM");
  return isatty(fd) == 1 && !term.empty() && term != "dumb";
}

std::string Paint(Style style, std::string_view text) {
  static const bool colour = TakesEscapes(STDOUT_FILENO) && Environment("NO_COLOR").empty();
  if (!colour || style == Style::kPlain || text.empty()) return std::string(text);
  return fmt::format("\x1b[{}m{}\x1b[0m", static_cast<int>(style), text);
}

size_t Width(std::string_view text) {
  size_t width = 0;
  while (!text.empty()) {
    const Character first = FirstCharacter(text);
    width += first.cells;
    text.remove_prefix(first.bytes);
  }
  return width;
}

std::string Cut(std::string_view text, size_t width) {
  if (Width(text) <= width) return std::string(text);
  const std::string_view mark = width > kEllipsis.size() ? kEllipsis : "";
  size_t kept = 0;
  for (size_t room = width - mark.size();;) {
    const Character next = FirstCharacter(text.substr(kept));
    if (next.cells > room) return fmt::format("{}{}", text.substr(0, kept), mark);
    room -= next.cells;
    kept += next.bytes;
  }
}

std::vector<std::string> Wrap(std::string_view text, size_t width) {
  std::vector<std::string> lines;
  while (!text.empty()) {
    const std::string_view word = text.substr(0, text.find(' '));
    text.remove_prefix(std::min(word.size() + 1, text.size()));
    if (!lines.empty() && Width(lines.back()) + 1 + Width(word) <= width) {
      lines.back().append(" ").append(word);
    } else {
      lines.emplace_back(word);
    }
  }
  return lines;
}

void Flush() {
  if (std::fflush(stdout) != 0) throw std::runtime_error("cannot write the output");
}

bool Screen::Available() {
  // This fails on a terminal that is not the controlling one, where job control does not apply.
  const pid_t foreground = tcgetpgrp(STDOUT_FILENO);
  return TakesEscapes(STDOUT_FILENO) && (foreground < 0 || foreground == getpgrp());
}

void Screen::Draw(const std::vector<std::string>& lines) {
  if (!Available()) return;
  std::string text;
  if (!saved_) {
    tcgetattr(STDOUT_FILENO, &saved_.emplace());
    termios keys = *saved_;
    keys.c_lflag &= ~static_cast<tcflag_t>(ICANON | ECHO);
    keys.c_cc[VMIN] = 1;
    keys.c_cc[VTIME] = 0;
    tcsetattr(STDOUT_FILENO, TCSANOW, &keys);
    text = kEnter;
  }
  // A line is erased before it is written, since afterwards that would take its last column too.
  for (size_t row = 1; const std::string& line : lines) {
    text += fmt::format("\x1b[{};1H\x1b[K{}", row++, line);
  }
  std::fputs(text.c_str(), stdout);
  Flush();
}

void Screen::Leave() {
  if (saved_ && Available()) {
    std::fputs(kLeave, stdout);
    std::fflush(stdout);
    tcsetattr(STDOUT_FILENO, TCSANOW, &*saved_);
  }
  saved_.reset();
}

}  // namespace mtier::ctl
