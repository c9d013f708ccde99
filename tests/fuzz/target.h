// A target takes any bytes. Its parser may refuse them, and must do nothing worse.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

#include "common/fd.h"

namespace mtier::fuzz {

/// Each target defines it. It may throw Failure.
void Parse(std::string_view input);

inline void Require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "violated: %s\n", what);
  std::abort();
}

/// Takes the first byte, or 0 if there is none.
inline unsigned char TakeByte(std::string_view& input) {
  if (input.empty()) return 0;
  const char first = input.front();
  input.remove_prefix(1);
  return first;
}

/// A file in memory, for parsers that take a path.
class File {
 public:
  explicit File(std::string_view bytes) : fd_(memfd_create("input", 0)) {
    Require(write(fd_.get(), bytes.data(), bytes.size()) == std::ssize(bytes), "a file is made");
  }
  std::string path() const { return ProcPath(fd_); }

 private:
  Fd fd_;
};

}  // namespace mtier::fuzz
