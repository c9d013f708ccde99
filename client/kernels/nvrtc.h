// NVRTC, loaded on first use. Each function throws Failure, saying what is missing, without it.
#pragma once

#include <cstdint>
#include <string>

#include "client/kernels/program.h"

namespace mtier::kernels {

struct Compiled {
  /// A cubin; or for a GPU that is newer than NVRTC, PTX for the driver to finish.
  std::string image;
  uint64_t signature = 0;
  std::string ptx;
  /// With each kernel's registers and spills.
  std::string log;
};

/// All but the program that decides what Compile gives.
std::string CompilerSettings(int architecture);

Compiled Compile(const Program& program, int architecture);

}  // namespace mtier::kernels
