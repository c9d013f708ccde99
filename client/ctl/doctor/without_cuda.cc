#include "client/ctl/doctor/checks.h"

namespace mtier::ctl {

void CheckGpus(const DaemonState&, Findings& findings) {
  findings.push_back({Level::kNote, "cuda", "this build has no GPU support",
                      "For GPUs, build with MTIER_CUDA=ON and the headers of CUDA 13."});
}

}  // namespace mtier::ctl
