#include "daemon/banks/gpu/segments.h"

#include <fcntl.h>

#include <set>

#include "common/failure.h"
#include "common/mutex.h"

namespace mtier::daemon {
namespace {

using cuda::Api;
using cuda::Check;

Mutex fabric_mutex;
std::set<int> fabric_devices GUARDED_BY(fabric_mutex);  // where a trial has worked

CUmemAllocationProp Properties(int device, unsigned handle_bits) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
  properties.requestedHandleTypes = static_cast<CUmemAllocationHandleType>(handle_bits);
  return properties;
}

template <typename Opaque>
std::string Bytes(const Opaque& handle) {
  return {reinterpret_cast<const char*>(&handle), sizeof handle};
}

class VmmSegment final : public Segment {
 public:
  VmmSegment(int device, unsigned handle_bits, uint64_t size) {
    const CUmemAllocationProp properties = Properties(device, handle_bits);
    Check(Api().MemCreate(&allocation_, size, &properties, 0), "allocate GPU memory");
  }
  ~VmmSegment() override { Api().MemRelease(allocation_); }

  Handle Export(v1::HandleType type) const override {
    if (type == v1::HANDLE_TYPE_CUDA_FABRIC) {
      CUmemFabricHandle fabric{};
      Check(Api().MemExportToShareableHandle(&fabric, allocation_, CU_MEM_HANDLE_TYPE_FABRIC, 0),
            "export a fabric handle");
      return {.bytes = Bytes(fabric)};
    }
    int descriptor = -1;
    Check(Api().MemExportToShareableHandle(&descriptor, allocation_,
                                           CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
          "export GPU memory as a descriptor");
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    return {.descriptor = Fd(descriptor)};
  }

  // The driver counts importers itself, and does not tell.
  bool InUse() const override { return false; }

 private:
  CUmemGenericAllocationHandle allocation_ = 0;
};

class IpcSegment final : public Segment {
 public:
  IpcSegment(int device, uint64_t size) : device_(device) {
    const cuda::DeviceScope scope(device);
    Check(Api().MemAlloc(&address_, size), "allocate GPU memory");
    // Unlike cuMemCreate, this allocator may hand back what the daemon freed, uncleared.
    CUresult result = Api().MemsetD8Async(address_, 0, size, CU_STREAM_LEGACY);
    if (result == CUDA_SUCCESS) result = Api().StreamSynchronize(CU_STREAM_LEGACY);
    if (result != CUDA_SUCCESS) Api().MemFree(address_);
    Check(result, "clear GPU memory");
  }
  ~IpcSegment() override {
    cuda::CleanUp(device_, [this](const cuda::Driver& api) { api.MemFree(address_); });
  }

  Handle Export(v1::HandleType) const override {
    const cuda::DeviceScope scope(device_);
    CUipcMemHandle handle{};
    Check(Api().IpcGetMemHandle(&handle, address_), "export a CUDA IPC handle");
    return {.bytes = Bytes(handle)};
  }

  bool InUse() const override { return false; }

 private:
  int device_;
  CUdeviceptr address_ = 0;
};

}  // namespace

std::unique_ptr<Segment> CreateVmmSegment(int device, unsigned handle_bits, uint64_t size) {
  return std::make_unique<VmmSegment>(device, handle_bits, size);
}

uint64_t VmmGranularity(int device, unsigned handle_bits) {
  const CUmemAllocationProp properties = Properties(device, handle_bits);
  size_t granularity = 0;
  Check(Api().MemGetAllocationGranularity(&granularity, &properties,
                                          CU_MEM_ALLOC_GRANULARITY_MINIMUM),
        "read the GPU's allocation granularity");
  return granularity;
}

std::string FabricProblem(int device) {
  if (cuda::Attribute(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED) != 1) {
    return "this GPU or driver has no fabric handles";
  }
  // A reload asks again, perhaps with the GPU too full for the trial.
  const MutexLock lock(fabric_mutex);
  if (fabric_devices.contains(device)) return "";
  try {
    const unsigned bits = CU_MEM_HANDLE_TYPE_FABRIC | CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    const VmmSegment trial(device, bits, VmmGranularity(device, bits));
    Handle handle = trial.Export(v1::HANDLE_TYPE_CUDA_FABRIC);
    CUmemGenericAllocationHandle imported = 0;
    Check(Api().MemImportFromShareableHandle(&imported, handle.bytes.data(),
                                             CU_MEM_HANDLE_TYPE_FABRIC),
          "import a fabric handle");
    Api().MemRelease(imported);
    fabric_devices.insert(device);
    return "";
  } catch (const Failure& failure) {
    if (failure.code() == Code::kOutOfMemory) return "the GPU is too full to try fabric handles";
    return fmt::format("fabric handles need a channel in /dev/nvidia-caps-imex-channels ({})",
                       failure.what());
  }
}

std::unique_ptr<Segment> CreateIpcSegment(int device, uint64_t size) {
  return std::make_unique<IpcSegment>(device, size);
}

}  // namespace mtier::daemon
