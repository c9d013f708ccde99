#include <algorithm>
#include <map>
#include <vector>

#include "client/segments/gpu.h"
#include "common/cuda/driver.h"
#include "common/mapping.h"

namespace mtier::client {
namespace {

using cuda::Api;
using cuda::Check;

// A segment is one registration where it can be, since no copy may cross from one to the next, and
// the program's own copies from a view would not know where to split. But drivers refuse some large
// ones, and then it is registered in parts.
class Registrations final : public Pinning {
 public:
  Registrations(std::byte* memory, int device) : memory_(memory), device_(device) {}

  ~Registrations() override {
    cuda::CleanUp(device_, [this](const cuda::Driver& api) {
      for (const Part& part : parts_) api.MemHostUnregister(memory_ + part.offset);
    });
  }

  bool Register(uint64_t size, unsigned flags) {
    const cuda::DeviceScope scope(device_);
    for (uint64_t offset = 0, step = size; offset < size;) {
      const uint64_t length = std::min(step, size - offset);
      const CUresult result = Api().MemHostRegister(memory_ + offset, length, flags);
      const bool too_large =
          result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_OUT_OF_MEMORY;
      if (too_large && length > kHugePageBytes) {
        step = RoundUp(length / 2, kHugePageBytes);
        continue;
      }
      if (result != CUDA_SUCCESS) return false;
      parts_.push_back({offset, length, {}});
      offset += length;
    }
    return true;
  }

  Extent GpuExtent(int device, uint64_t offset) override {
    Part& part = *std::partition_point(parts_.begin(), parts_.end(), [offset](const Part& known) {
      return known.offset + known.length <= offset;
    });
    // On some platforms a GPU knows pinned memory by another address than the CPU does.
    CUdeviceptr& address = part.addresses[device];
    if (address == 0) {
      const cuda::DeviceScope scope(device);
      Check(Api().MemHostGetDevicePointer(&address, memory_ + part.offset, 0),
            "find a host bank's address on the GPU");
    }
    return {address + (offset - part.offset), part.offset + part.length - offset};
  }

 private:
  struct Part {
    uint64_t offset;
    uint64_t length;
    std::map<int, CUdeviceptr> addresses;
  };

  std::byte* const memory_;
  const int device_;
  std::vector<Part> parts_;
};

}  // namespace

std::unique_ptr<Pinning> Pin(std::byte* memory, uint64_t size, int device, Access access) {
  unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
  if (access == Access::kReadOnly) {
    if (cuda::Attribute(device, CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED) != 1)
      return nullptr;
    flags |= CU_MEMHOSTREGISTER_READ_ONLY;
  }
  auto pinning = std::make_unique<Registrations>(memory, device);
  return pinning->Register(size, flags) ? std::move(pinning) : nullptr;
}

}  // namespace mtier::client
