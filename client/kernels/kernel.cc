#include "client/kernels/kernel.h"

#include <memory>

#include "common/checksums.h"
#include "common/cuda/driver.h"
#include "common/failure.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::kernels {
namespace {

using cuda::Api;
using cuda::Check;

constexpr uint64_t kMaxSourceBytes = kMiB;
constexpr uint64_t kIds = uint64_t{1} << 48;
constexpr int kArchitectureWithoutGpu = 90;

// Its lock is never held while compiling.
struct Registry {
  std::mutex mutex;
  std::map<uint64_t, std::unique_ptr<Kernel>> by_id;
  std::map<std::pair<int, int>, Kernel> built_in;  // by two dtypes, or MTIER_OPAQUE and a unit
  Kernel probe{ProbeProgram()};
};

// Never destroyed, since other threads may launch during exit.
Registry& Kernels() {
  static auto* const registry = new Registry;
  return *registry;
}

Kernel& BuiltIn(std::pair<int, int> key, const auto& make) {
  auto& kernels = Kernels().built_in;
  const std::lock_guard lock(Kernels().mutex);
  const auto known = kernels.find(key);
  return (known != kernels.end() ? known : kernels.try_emplace(key, make()).first)->second;
}

int ArchitectureOf(int device) {
  return 10 * cuda::Attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR).value_or(0) +
         cuda::Attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR).value_or(0);
}

int DefaultArchitecture() try {
  cuda::CheckDevice(0);
  return ArchitectureOf(0);
} catch (const Failure&) {
  return kArchitectureWithoutGpu;
}

}  // namespace

uint64_t Kernel::Create(std::string_view source, int architecture) {
  if (source.size() > kMaxSourceBytes) {
    Fail(Code::kInvalidArgument, "the kernel's text is over the limit of {}",
         FormatSize(kMaxSourceBytes));
  }
  if (source.starts_with(kByteOrderMark)) source.remove_prefix(kByteOrderMark.size());
  auto made = std::make_unique<Kernel>(ElementwiseProgram(source));
  Registry& registry = Kernels();
  // The id is a hash of the text, so it is the same in every rank, and a made-up one is refused.
  uint64_t id = Hash(source) % (kIds - 1) + 1;
  const auto find = [&]() -> Kernel* {
    for (; registry.by_id.contains(id); id = id % (kIds - 1) + 1) {
      Kernel& known = *registry.by_id[id];
      if (known.program_.text == made->program_.text) return &known;
    }
    return nullptr;
  };
  std::unique_lock lock(registry.mutex);
  Kernel* known = find();
  lock.unlock();
  Kernel& kernel = known != nullptr ? *known : *made;
  {
    const std::lock_guard compiling(kernel.mutex_);
    kernel.ImageFor(architecture != 0 ? architecture : DefaultArchitecture());
  }
  lock.lock();
  if (find() == nullptr) registry.by_id[id] = std::move(made);
  return id;
}

Kernel& Kernel::Find(uint64_t id) {
  Registry& registry = Kernels();
  const std::lock_guard lock(registry.mutex);
  const auto found = registry.by_id.find(id);
  if (found != registry.by_id.end()) return *found->second;
  Fail(Code::kInvalidArgument,
       "{} is not a kernel id. Give 0 for a copy, or what create_kernel returned in this process",
       static_cast<int64_t>(id));
}

Kernel& Kernel::Copy(int unit_bytes) {
  return BuiltIn({MTIER_OPAQUE, unit_bytes}, [&] { return CopyProgram(unit_bytes); });
}

Kernel& Kernel::Cast(mtier_dtype to, mtier_dtype from) {
  return BuiltIn({to, from}, [&] { return CastProgram(to, from); });
}

Kernel& Kernel::Probe() { return Kernels().probe; }

const Image& Kernel::ImageFor(int architecture) {
  if (const auto known = images_.find(architecture); known != images_.end()) return known->second;
  Image image = Build(program_, architecture);
  if (!images_.empty() && image.signature != signature_) {
    Fail(Code::kInvalidArgument,
         "the kernel takes other types on sm_{} than on sm_{}. Use the same on every GPU",
         architecture, images_.begin()->first);
  }
  signature_ = image.signature;
  return images_[architecture] = std::move(image);
}

CUfunction Kernel::Load(int device) {
  const std::lock_guard lock(mutex_);
  CUfunction& function = functions_[device];
  if (function != nullptr) return function;
  CUmodule module = nullptr;
  const CUresult result =
      Api().ModuleLoadData(&module, ImageFor(ArchitectureOf(device)).bytes.data());
  if (result == CUDA_ERROR_INVALID_IMAGE || result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION) {
    Fail(Code::kUnsupported,
         "the driver cannot load what NVRTC has compiled ({}). Upgrade the driver, or set "
         "MTIER_NVRTC to an older libnvrtc",
         cuda::ErrorName(result));
  }
  Check(result, "load a kernel");
  Check(Api().ModuleGetFunction(&function, module, "mtier_kernel"), "load a kernel");
  return function;
}

void Kernel::Launch(int device, LaunchShape shape, CUstream stream, void* arguments) {
  Check(Api().LaunchKernel(Load(device), shape.blocks, 1, 1, shape.threads, 1, 1, 0, stream,
                           &arguments, nullptr),
        "launch a kernel");
}

}  // namespace mtier::kernels
