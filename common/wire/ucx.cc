#include "common/wire/ucx.h"

#include <filesystem>

namespace mtier::wire {

std::unique_ptr<UcxWire> OpenUcxWire(int, Patience) {
  Fail(Code::kUnsupported, "this build has no UCX plug-in. Use transport=tcp");
}

bool HasUcx() { return false; }

bool HasRdma() {
  std::error_code error;
  return !std::filesystem::is_empty("/sys/class/infiniband", error) && !error;
}

}  // namespace mtier::wire
