// libmtier_kernels. It is not linked, since a build without CUDA has none.
#include "mtier/kernels.h"

#include <dlfcn.h>

#include "python_client/native/client.h"

namespace mtier::python {
namespace {

using OperandFields = std::tuple<void*, uint64_t, uint32_t, uint32_t>;

struct {
  decltype(&mtier_kernels_last_error) last_error;
  decltype(&mtier_create_kernel) create;
  decltype(&mtier_launch_kernel) launch;
  decltype(&mtier_describe_sides) describe_sides;
} kernels;

void LoadKernels(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  const auto find = [library]<typename Pointer>(Pointer& function, const char* name) {
    function = library == nullptr ? nullptr : reinterpret_cast<Pointer>(dlsym(library, name));
    if (function == nullptr) throw Error(MTIER_UNSUPPORTED, dlerror());
  };
  find(kernels.last_error, "mtier_kernels_last_error");
  find(kernels.create, "mtier_create_kernel");
  find(kernels.launch, "mtier_launch_kernel");
  find(kernels.describe_sides, "mtier_describe_sides");
}

void CheckKernels(mtier_status status) {
  if (status != MTIER_OK) throw Error(status, kernels.last_error());
}

mtier_kernel CreateKernel(const std::string& source, uint32_t architecture) {
  return Interruptibly([=] {
    mtier_kernel kernel = 0;
    CheckKernels(kernels.create(source.c_str(), architecture, &kernel));
    return kernel;
  });
}

void LaunchKernel(mtier_kernel kernel, mtier_stream stream, const std::vector<OperandFields>& given,
                  uint32_t output_count, void* sideband, uint64_t sideband_bytes,
                  int64_t sideband_value, uint32_t parallel_chunks, uint32_t forced_sm_per_side,
                  bool wrong_side) {
  std::vector<mtier_operand> operands;
  operands.reserve(given.size());
  for (const auto& [pointer, length, dtype, item_bytes] : given) {
    operands.push_back({pointer, length, dtype, item_bytes});
  }
  const mtier_launch launch = {sizeof launch,
                               wrong_side ? MTIER_WRONG_SIDE : 0,
                               stream,
                               operands.data(),
                               operands.data() + output_count,
                               output_count,
                               static_cast<uint32_t>(operands.size()) - output_count,
                               sideband,
                               sideband_bytes,
                               sideband_value,
                               parallel_chunks,
                               forced_sm_per_side};
  const GilReleased released;
  CheckKernels(kernels.launch(kernel, &launch));
}

auto DescribeSides(int32_t device) {
  return Interruptibly([=] {
    mtier_sides_info info = MTIER_SIDES_INFO_INIT;
    CheckKernels(kernels.describe_sides(device, &info));
    return std::tuple(std::vector(info.sm_sides, info.sm_sides + info.sm_count), info.mask,
                      info.unclear == nullptr ? std::nullopt : std::optional(info.unclear));
  });
}

}  // namespace

void AddKernels(PyObject* module) {
  AddFunctions(
      module, {Function<LoadKernels>("load_kernels"), Function<CreateKernel>("create_kernel"),
               Function<LaunchKernel>("launch_kernel"), Function<DescribeSides>("describe_sides")});
}

}  // namespace mtier::python
