// Compiled kernels, kept on disk so that each is compiled once for a user and not for each process.
//
// Any file there may be deleted at any time. One that is damaged, or another user's, is compiled
// anew, and a directory that cannot be written only costs time.
#pragma once

#include "client/kernels/nvrtc.h"

namespace mtier::kernels {

/// Thread-safe. Throws Failure. The image's bytes end with its key, which the driver does not read:
/// a line that names the compiler, the program's text, and a NUL.
Image Build(const Program& program, int architecture);

}  // namespace mtier::kernels
