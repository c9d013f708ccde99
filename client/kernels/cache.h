// Compiled kernels, kept on disk so that each is compiled once for a user and not for each process.
//
// Any file there may be deleted at any time. One that is damaged, or another's, is compiled anew,
// and a directory that cannot be written only costs time.
#pragma once

#include <cstdint>
#include <string>

#include "client/kernels/program.h"

namespace mtier::kernels {

struct Image {
  /// What the driver loads; then a line that names the compiler, the program's text, and a NUL.
  /// The driver reads no further than its own part.
  std::string bytes;
  uint64_t signature = 0;
};

/// Thread-safe. Throws Failure.
Image Build(const Program& program, int architecture);

}  // namespace mtier::kernels
