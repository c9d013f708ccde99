// NVRTC, loaded on first use. Without it, each function throws a Failure that says what is missing.
#pragma once

#include <cstdint>
#include <string>

#include "client/kernels/program.h"

namespace mtier::kernels {

struct Image {
  /// A cubin; or for a GPU that is newer than NVRTC, PTX for the driver to finish.
  std::string bytes;
  uint64_t signature = 0;
  /// The cache keeps neither. The log has each kernel's registers and spills.
  std::string ptx, log;
};

/// The compiler's version and options: with the program, all that decides what Compile gives.
std::string CompilerSettings(int architecture);

Image Compile(const Program& program, int architecture);

}  // namespace mtier::kernels
