#include "client/ctl/doctor/persistence.h"

#include <dlfcn.h>

namespace mtier::ctl {
namespace {

// Its header comes only with the whole toolkit. Every function returns 0 for success.
template <typename... Arguments>
bool Call(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  return function != nullptr &&
         reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

}  // namespace

std::optional<bool> IsPersistent(const std::string& pci_bus_id) {
  static const bool ready = Call("nvmlInit_v2");
  void* device = nullptr;
  int mode = 0;
  if (ready && Call("nvmlDeviceGetHandleByPciBusId_v2", pci_bus_id.c_str(), &device) &&
      Call("nvmlDeviceGetPersistenceMode", device, &mode)) {
    return mode != 0;
  }
  return std::nullopt;
}

}  // namespace mtier::ctl
