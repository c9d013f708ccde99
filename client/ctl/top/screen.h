// The whole terminal, taken over and given back. It needs only what every terminal since the VT100
// knows, and so no terminfo database, which a wheel could not count on.
#pragma once

#include <termios.h>

#include <optional>
#include <string>
#include <vector>

namespace mtier::ctl {

class Screen {
 public:
  /// Whether standard output is such a terminal, with this process in its foreground.
  static bool Available();

  Screen() = default;
  Screen(const Screen&) = delete;
  Screen& operator=(const Screen&) = delete;
  ~Screen() { Leave(); }

  /// Takes the terminal over, if need be. In the background it does nothing.
  void Draw(const std::vector<std::string>& lines);
  /// Puts the terminal back as it was, until the next Draw.
  void Leave();

  bool entered() const { return saved_.has_value(); }

 private:
  std::optional<termios> saved_;
};

}  // namespace mtier::ctl
