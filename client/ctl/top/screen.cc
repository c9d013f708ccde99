#include "client/ctl/top/screen.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cstdio>

#include "client/ctl/display.h"

namespace mtier::ctl {
namespace {

// The second screen, no cursor, and no wrapping: a terminal may find an emoji wider than we do.
constexpr const char* kEnter = "\x1b[?1049h\x1b[?25l\x1b[?7l";
constexpr const char* kLeave = "\x1b[?7h\x1b[?25h\x1b[?1049l";

}  // namespace

bool Screen::Available() {
  // A terminal that is not this process's own has no background.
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
  const size_t rows = ExtentOf(STDOUT_FILENO).rows;
  for (size_t row = 0; row < rows; ++row) {
    const bool more = row < lines.size();
    text += fmt::format("\x1b[{};1H{}", row + 1, more ? "\x1b[K" + lines[row] : "\x1b[J");
    if (!more) break;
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
