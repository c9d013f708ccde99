#include "client/kernels/program.h"

#include "client/base/dtypes.h"
#include "common/failure.h"
#include "common/text.h"

namespace mtier::kernels {
namespace {

constexpr std::string_view kPrelude =
#include "dtype.inc"
#include "numbers.inc"
// These need those above.
#include "arguments.inc"
#include "hardware.inc"
    "using namespace mtier::device::names;\n";

constexpr std::string_view kElementwise =
#include "hooks.inc"
#include "stripes.inc"
// This needs those above.
#include "elementwise.inc"
    ;

constexpr std::string_view kScaling =
#include "scaled.inc"
#include "scaling.inc"
    ;

constexpr std::string_view kProbe =
#include "probe.inc"
    ;

// The empty line ends whatever a last backslash would continue.
std::string Join(std::string_view source, std::string_view kernel) {
  return fmt::format("{}#line 1 \"source\"\n{}\n\n{}", kPrelude, source, kernel);
}

// CUDA's own headers change only with NVRTC, whose version the cache knows.
bool IncludesOtherFiles(std::string_view source) {
  constexpr std::string_view kWord = "include";
  for (size_t at = 0; (at = source.find(kWord, at)) != std::string_view::npos;) {
    const bool directive = Trim(source.substr(0, at)).ends_with('#');
    at += kWord.size();
    if (directive && !Trim(source.substr(at)).starts_with("<cuda")) return true;
  }
  return false;
}

}  // namespace

Program ElementwiseProgram(std::string_view source) {
  return {Join(source, kElementwise), true, !IncludesOtherFiles(source)};
}

Program CopyProgram(int unit_bytes) {
  const std::string unit = unit_bytes == 16 ? "uint4" : fmt::format("uint{}_t", 8 * unit_bytes);
  return ElementwiseProgram(fmt::format(
      "__device__ void element(int64_t, int64_t, {0}& to, {0} from) {{ to = from; }}", unit));
}

Program CastProgram(mtier_dtype to, mtier_dtype from) {
  using client::DtypeName;
  if (to == MTIER_SCALED_FP8 || from == MTIER_SCALED_FP8) {
    const bool encodes = to == MTIER_SCALED_FP8;
    return {Join(fmt::format("using Value = {};\nconstexpr bool kEncodes = {};",
                             DtypeName(encodes ? from : to), encodes),
                 kScaling)};
  }
  return ElementwiseProgram(
      fmt::format("__device__ void element(int64_t, int64_t, {0}& to, {1} from) {{\n"
                  "  to = mtier::device::Cast<{0}>(from);\n}}",
                  DtypeName(to), DtypeName(from)));
}

Program ProbeProgram() { return {Join("", kProbe)}; }

}  // namespace mtier::kernels
