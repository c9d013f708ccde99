// cuMemAlloc and the legacy IPC that shares its blocks. An importer holds a POSIX lock on the
// memfd, which lets the exporter notice that it is freeing too early. Such a lock ends with its
// process and does not pass to a forked child.
#include <cuda.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <string>

#include "tests/fake_cuda/driver.h"

using namespace fake_cuda;

namespace {

CUresult Place(Region::Kind kind, const std::shared_ptr<Physical>& memory, CUdeviceptr* address) {
  const size_t alignment = memory->size() < kGranularity ? PageSize() : kGranularity;
  const CUdeviceptr base = Reserve(memory->size(), alignment, false);
  if (base == 0) return CUDA_ERROR_OUT_OF_MEMORY;
  if (!MapRegion(kind, base, memory)) {
    Unreserve(base);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  *address = base;
  return CUDA_SUCCESS;
}

void MarkImported(const Physical& memory) {
  struct flock lock {};
  lock.l_type = F_RDLCK;
  fcntl(memory.fd(), F_SETLK, &lock);
}

void CheckNoImporter(const Region& region) {
  struct flock lock {};
  lock.l_type = F_WRLCK;
  if (fcntl(region.memory->fd(), F_GETLK, &lock) != 0 || lock.l_type == F_UNLCK) return;
  Violation("cuMemFree: process " + std::to_string(lock.l_pid) + " still has " + Hex(region.base) +
            " open through IPC");
}

}  // namespace

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return Call("cuMemAlloc", Needs::kNoCapture, [&](Driver&) {
    if (address == nullptr || size == 0) return CUDA_ERROR_INVALID_VALUE;
    std::shared_ptr<Physical> memory;
    if (const CUresult error = Physical::Create(CurrentContext()->device, size, 0, memory)) {
      return error;
    }
    return Place(Region::Kind::kAllocation, memory, address);
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return Call("cuMemFree", Needs::kNoCapture, [&](Driver&) {
    if (address == 0) return CUDA_SUCCESS;
    const RegionPtr region = FindRegion(Region::Kind::kAllocation, address);
    if (!region) return CUDA_ERROR_INVALID_VALUE;
    CheckNoImporter(*region);
    RemoveRegion(region, "cuMemFree");
    return CUDA_SUCCESS;
  });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return Call("cuMemGetInfo", Needs::kContext, [&](Driver& driver) {
    const Config& config = driver.config;
    const size_t used = driver.used[config.visible[CurrentContext()->device]];
    if (free != nullptr) *free = config.memory - used;
    if (total != nullptr) *total = config.memory;
    return CUDA_SUCCESS;
  });
}

CUresult cuPointerGetAttribute(void* answer, CUpointer_attribute attribute, CUdeviceptr address) {
  return Call("cuPointerGetAttribute", Needs::kNoFault, [&](Driver& driver) {
    const RegionPtr region = FindRegion(address);
    if (answer == nullptr || !region) return CUDA_ERROR_INVALID_VALUE;
    if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
      *static_cast<unsigned*>(answer) =
          region->OnDevice() ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
      return CUDA_SUCCESS;
    }
    if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) return CUDA_ERROR_NOT_SUPPORTED;
    const auto& visible = driver.config.visible;
    *static_cast<int*>(answer) =
        region->OnDevice()
            ? static_cast<int>(std::ranges::find(visible, region->memory->gpu()) - visible.begin())
            : region->context->device;
    return CUDA_SUCCESS;
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  return Call("cuIpcGetMemHandle", Needs::kContext, [&](Driver&) {
    const RegionPtr region = FindRegion(Region::Kind::kAllocation, address);
    if (handle == nullptr || !region) return CUDA_ERROR_INVALID_VALUE;
    const Ticket ticket = region->memory->Export(Ticket::Kind::kIpc);
    *handle = {};
    std::memcpy(handle->reserved, &ticket, sizeof ticket);
    return CUDA_SUCCESS;
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
  return Call("cuIpcOpenMemHandle", Needs::kNoCapture, [&](Driver& driver) {
    Ticket ticket{};
    std::memcpy(&ticket, handle.reserved, sizeof ticket);
    if (address == nullptr || flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS ||
        ticket.kind != Ticket::Kind::kIpc) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    if (ticket.pid == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
    for (const auto& [base, region] : driver.regions) {
      if (region->kind == Region::Kind::kIpc && region->context == CurrentContext() &&
          region->memory->inode() == ticket.inode) {
        ++region->opens;
        *address = base;
        return CUDA_SUCCESS;
      }
    }
    std::shared_ptr<Physical> memory;
    if (const CUresult error = Physical::Import(ticket, memory)) return error;
    if (!memory->ReachableFrom(CurrentContext()->device)) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    MarkImported(*memory);
    return Place(Region::Kind::kIpc, memory, address);
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return Call("cuIpcCloseMemHandle", Needs::kNoCapture, [&](Driver&) {
    const RegionPtr region = FindRegion(Region::Kind::kIpc, address);
    if (!region) return CUDA_ERROR_INVALID_VALUE;
    if (region->context != CurrentContext()) return CUDA_ERROR_INVALID_CONTEXT;
    if (--region->opens == 0) RemoveRegion(region, "cuIpcCloseMemHandle");
    return CUDA_SUCCESS;
  });
}
