#include <array>
#include <atomic>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>

#include "client/base/kernel_library.h"
#include "client/segments/gpu.h"
#include "common/cuda/driver.h"
#include "common/gpu_uuid.h"
#include "common/text.h"

namespace mtier::client {
namespace {

using cuda::Api;
using cuda::Check;

template <typename Opaque>
Opaque FromBytes(std::string_view bytes) {
  Opaque handle{};
  if (bytes.size() != sizeof handle) {
    Fail(Code::kInternal, "mtierd sent a GPU handle of {} bytes. Install matching versions",
         bytes.size());
  }
  std::memcpy(&handle, bytes.data(), sizeof handle);
  return handle;
}

// What the two ways of sharing GPU memory have in common: each GPU is let in on first use.
class GpuSegment : public Segment {
 public:
  ~GpuSegment() override {
    if (prober_ != nullptr) prober_->forget_pages(device(), reinterpret_cast<void*>(address()));
    if (stream_ == nullptr) return;
    cuda::CleanUp(user_, [this](const cuda::Driver& api) { api.StreamDestroy(stream_); });
  }

  Extent GpuExtent(int device, uint64_t offset) final {
    const std::lock_guard lock(mutex_);
    auto known = addresses_.find(device);
    if (known == addresses_.end()) {
      const cuda::DeviceScope scope(device);
      known = addresses_.emplace(device, GrantAccess(device)).first;
    }
    return {known->second + offset, size() - offset};
  }

  void CopyWithHost(Direction direction, uint64_t offset, std::byte* pointer,
                    uint64_t length) final {
    const CUdeviceptr own = GpuExtent(user_, offset).address;
    const auto theirs = reinterpret_cast<CUdeviceptr>(pointer);
    const bool write = direction == Direction::kWrite;
    const cuda::DeviceScope scope(user_);
    CUstream stream = HostStream();
    Check(Api().MemcpyAsync(write ? own : theirs, write ? theirs : own, length, stream),
          "copy between host memory and a gpu bank");
    Check(Api().StreamSynchronize(stream), "copy between host memory and a gpu bank");
  }

  void ProbePages(int user) final {
    if (user != device() || read_only() || probed_.exchange(true)) return;
    // device() is only the first user where the owner is hidden, or the handle does not tell.
    if (gpu_ != FormatGpuUuid(cuda::DeviceUuid(user))) return;
    try {
      prober_ = &KernelLibrary::Get();
      prober_->probe_pages(user, reinterpret_cast<void*>(address()), size());
    } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): a launch will say what is missing.
    }
  }

 protected:
  GpuSegment(std::shared_ptr<Lease> lease, uint64_t size, const GpuHandle& handle, int user)
      : Segment(std::move(lease), size, handle.access),
        gpu_(FormatGpuUuid(handle.gpu_uuid)),
        user_(user) {}

  /// Gives `device`, which is current, access, and returns the segment's address there.
  virtual CUdeviceptr GrantAccess(int device) = 0;

  void CheckAccess(CUresult result, int device) const {
    if (result == CUDA_SUCCESS) return;
    Fail(result == CUDA_ERROR_OUT_OF_MEMORY ? Code::kOutOfMemory : Code::kUnsupported,
         "GPU {} cannot reach a bank on {} ({}). It needs peer access (see nvidia-smi topo -m), "
         "and a container needs both GPUs; or use a host bank",
         device, gpu_, cuda::ErrorName(result));
  }

  const std::map<int, CUdeviceptr>& addresses() const { return addresses_; }
  int user() const { return user_; }

 private:
  CUstream HostStream() {
    const std::lock_guard lock(mutex_);
    if (stream_ == nullptr) {
      Check(Api().StreamCreate(&stream_, CU_STREAM_NON_BLOCKING), "create a copy stream");
    }
    return stream_;
  }

  const std::string gpu_;
  // The first GPU to use it, whose context serves from then on: another would cost half a GiB.
  const int user_;
  std::mutex mutex_;
  std::map<int, CUdeviceptr> addresses_;
  CUstream stream_ = nullptr;
  std::atomic<bool> probed_ = false;
  const KernelLibrary* prober_ = nullptr;
};

// Virtual memory, mapped once at an address that every GPU shares.
class VirtualMapping {
 public:
  VirtualMapping(CUmemGenericAllocationHandle allocation, uint64_t size, int device)
      : size_(size), device_(device) {
    CUresult result = Api().MemAddressReserve(&address_, size, 0, 0, 0);
    if (result == CUDA_SUCCESS) {
      result = Api().MemMap(address_, size, 0, allocation, 0);
      if (result != CUDA_SUCCESS) Api().MemAddressFree(address_, size);
    }
    Api().MemRelease(allocation);  // the mapping holds the memory
    Check(result, "map a segment of a gpu bank");
  }
  VirtualMapping(const VirtualMapping&) = delete;
  VirtualMapping& operator=(const VirtualMapping&) = delete;
  ~VirtualMapping() {
    cuda::CleanUp(device_, [this](const cuda::Driver& api) {
      api.MemUnmap(address_, size_);
      api.MemAddressFree(address_, size_);
    });
  }

  CUdeviceptr address() const { return address_; }

 private:
  const uint64_t size_;
  const int device_;
  CUdeviceptr address_ = 0;
};

class VmmSegment final : public GpuSegment {
 public:
  VmmSegment(std::shared_ptr<Lease> lease, uint64_t size, const GpuHandle& handle, int user,
             int owner)
      : GpuSegment(std::move(lease), size, handle, user), mapping_(Import(handle), size, user) {
    MappedAt(GpuExtent(user, 0).address, owner);
  }

 private:
  CUmemGenericAllocationHandle Import(const GpuHandle& handle) const {
    CUmemGenericAllocationHandle allocation = 0;
    if (handle.type == GpuHandle::Type::kDescriptor) {
      void* descriptor = reinterpret_cast<void*>(static_cast<intptr_t>(handle.descriptor));
      CheckAccess(Api().MemImportFromShareableHandle(&allocation, descriptor,
                                                     CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
                  user());
      return allocation;
    }
    auto fabric = FromBytes<CUmemFabricHandle>(handle.bytes);
    const CUresult result =
        Api().MemImportFromShareableHandle(&allocation, &fabric, CU_MEM_HANDLE_TYPE_FABRIC);
    if (result == CUDA_ERROR_NOT_PERMITTED) {
      Fail(Code::kPermission,
           "cannot import a fabric handle. Give this process mtierd's channel in "
           "/dev/nvidia-caps-imex-channels, or set the bank's handle to auto");
    }
    CheckAccess(result, user());
    return allocation;
  }

  CUdeviceptr GrantAccess(int device) override {
    const CUmemAccessDesc access{
        {CU_MEM_LOCATION_TYPE_DEVICE, device},
        read_only() ? CU_MEM_ACCESS_FLAGS_PROT_READ : CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CheckAccess(Api().MemSetAccess(mapping_.address(), size(), &access, 1), device);
    return mapping_.address();
  }

  VirtualMapping mapping_;
};

// Legacy IPC, opened in each GPU's context.
class IpcSegment final : public GpuSegment {
 public:
  IpcSegment(std::shared_ptr<Lease> lease, uint64_t size, const GpuHandle& handle, int user)
      : GpuSegment(std::move(lease), size, handle, user),
        handle_(FromBytes<CUipcMemHandle>(handle.bytes)) {
    EndsWithDaemon();
    MappedAt(GpuExtent(user, 0).address, user);
  }
  ~IpcSegment() override {
    for (const auto& opened : addresses()) {
      cuda::CleanUp(opened.first,
                    [&](const cuda::Driver& api) { api.IpcCloseMemHandle(opened.second); });
    }
  }

 private:
  CUdeviceptr GrantAccess(int device) override {
    CUdeviceptr opened = 0;
    CheckAccess(Api().IpcOpenMemHandle(&opened, handle_, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
                device);
    return opened;
  }

  const CUipcMemHandle handle_;
};

std::optional<uint32_t> NearestNode(int device) {
  int node = cuda::Attribute(device, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID).value_or(-1);
  std::array<char, 32> bus{};
  // Drivers before 12.2 do not say, and the kernel does.
  if (node < 0 && Api().DeviceGetPCIBusId(bus.data(), bus.size() - 1, device) == CUDA_SUCCESS) {
    std::ifstream(fmt::format("/sys/bus/pci/devices/{}/numa_node", Lower(bus.data()))) >> node;
  }
  return node < 0 ? std::nullopt : std::optional<uint32_t>(node);
}

}  // namespace

void OnGpu(int device, const std::function<void()>& action, bool only_queues) {
  const cuda::ContextScope scope(device);
  std::optional<cuda::RelaxedCapture> relaxed;
  if (!only_queues) relaxed.emplace();
  action();
}

GpuFacts DescribeGpu(int device) {
  GpuFacts facts = {cuda::DeviceUuid(device), NearestNode(device)};
  std::array<char, 256> name{};
  Check(Api().DeviceGetName(name.data(), name.size() - 1, device), "read the GPU's name");
  Check(Api().DeviceTotalMem(&facts.memory_bytes, device), "read the GPU's memory size");
  facts.name = name.data();
  return facts;
}

std::unique_ptr<Segment> MapGpuSegment(std::shared_ptr<Lease> lease, uint64_t size,
                                       const GpuHandle& handle, int device) {
  const std::optional<int> owner = cuda::FindDevice(handle.gpu_uuid);
  const int user = device != kHost ? device : owner.value_or(0);
  const cuda::DeviceScope scope(user);
  if (handle.type == GpuHandle::Type::kIpc) {
    return std::make_unique<IpcSegment>(std::move(lease), size, handle, user);
  }
  return std::make_unique<VmmSegment>(std::move(lease), size, handle, user, owner.value_or(user));
}

}  // namespace mtier::client
