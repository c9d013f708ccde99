#include "client/base/kernel_library.h"

#include <dlfcn.h>

#include "common/failure.h"
#include "common/places.h"
#include "common/text.h"

namespace mtier::client {
namespace {

constexpr const char* kFile = "libmtier_kernels.so.0";

KernelLibrary Load() {
  void* library = dlopen(FindOwnLibrary(kFile).value_or(kFile).c_str(), RTLD_NOW | RTLD_LOCAL);
  const auto refuse = [] {
    Fail(Code::kUnsupported,
         "mtier's kernels cannot be loaded ({}). Build mtier where the CUDA headers are, and "
         "install all of it",
         Printable(dlerror()));
  };
  if (library == nullptr) refuse();
  const auto find = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) refuse();
  };
  KernelLibrary loaded{};
  find(loaded.last_error, "mtier_kernels_last_error");
  find(loaded.launch_cast, "mtier_launch_cast");
  find(loaded.probe_pages, "mtier_probe_pages");
  find(loaded.forget_pages, "mtier_forget_pages");
  return loaded;
}

}  // namespace

const KernelLibrary& KernelLibrary::Get() {
  static const KernelLibrary library = Load();
  return library;
}

void KernelLibrary::Check(mtier_status status) const {
  if (status != MTIER_OK) throw Failure(static_cast<Code>(status), last_error());
}

}  // namespace mtier::client
