// libmtier_kernels, which libmtier loads only when it first needs a kernel.
#pragma once

#include "mtier/kernels.h"

namespace mtier::client {

struct KernelLibrary {
  /// Throws Failure if it is not installed.
  static const KernelLibrary& Get();

  /// Throws the failure that one of its functions has just reported.
  void Check(mtier_status status) const;

  decltype(&mtier_kernels_last_error) last_error;
  decltype(&mtier_launch_cast) launch_cast;
  decltype(&mtier_probe_pages) probe_pages;
  decltype(&mtier_forget_pages) forget_pages;
};

}  // namespace mtier::client
