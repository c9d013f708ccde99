// Takes the place of gpu_bank.cc in a build without CUDA.
#include "daemon/banks/gpu/gpu_bank.h"

namespace mtier::daemon {

std::unique_ptr<Bank> OpenGpuBank(const Table& settings) {
  settings.Get("kind", "gpu")
      .Reject("this mtierd was built without GPU support. Rebuild it with the CUDA headers");
}

}  // namespace mtier::daemon
