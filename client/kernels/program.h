// The text of each kernel: the files of device/ around a few lines of its own. It includes nothing,
// so it is all that a compiler needs, and all that a cache must compare.
#pragma once

#include <string>
#include <string_view>

#include "mtier/dtype.h"

namespace mtier::kernels {

struct Program {
  std::string text;
  /// Whether it has a Signature.
  bool elementwise = false;
  /// False if a user's text includes files, which may change.
  bool cacheable = true;
};

Program ElementwiseProgram(std::string_view source);
/// Of units of 1, 2, 4, 8 or 16 bytes.
Program CopyProgram(int unit_bytes);
/// Elementwise, unless one type is MTIER_SCALED_FP8.
Program CastProgram(mtier_dtype to, mtier_dtype from);
Program ProbeProgram();

}  // namespace mtier::kernels
