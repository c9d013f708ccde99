// The library is never closed: the driver does not expect to be unloaded.
#include "tests/conformance/driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace conformance {
namespace {

template <typename Function>
void Bind(Function& function, const char* name, int version) {
  function = reinterpret_cast<Function>(LookUp(name, version));
  if (function == nullptr) throw std::runtime_error(std::string("the driver lacks ") + name);
}

}  // namespace

void* LookUp(const char* name, int version) {
  void* function = nullptr;
  const CUresult result =
      cu.GetProcAddress(name, &function, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
  return result == CUDA_SUCCESS ? function : nullptr;
}

void LoadDriver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw std::runtime_error(dlerror());
  cu.GetProcAddress =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(library, "cuGetProcAddress_v2"));
  if (cu.GetProcAddress == nullptr) throw std::runtime_error("the driver is older than CUDA 12.0");
#define CONFORMANCE_BIND(name, version) Bind(cu.name, "cu" #name, version);
  CONFORMANCE_FUNCTIONS(CONFORMANCE_BIND)
#undef CONFORMANCE_BIND
}

}  // namespace conformance
