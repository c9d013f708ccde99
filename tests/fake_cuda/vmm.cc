// Virtual memory management: handles, reservations, mappings and access. None of it needs a
// context, and none of it waits for queued work.
#include <cuda.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <string_view>
#include <vector>

#include "tests/fake_cuda/driver.h"

using namespace fake_cuda;

namespace {

constexpr unsigned kFd = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
constexpr unsigned kFabric = CU_MEM_HANDLE_TYPE_FABRIC;

template <typename Body>
CUresult VmmCall(std::string_view name, Body body) {
  return Call(name, Needs::kNoFault, [&](Driver& driver) {
    return driver.config.vmm ? body(driver) : CUDA_ERROR_NOT_SUPPORTED;
  });
}

// Callers combine the types as bits, which takes the field outside its enumeration's values.
unsigned RequestedTypes(const CUmemAllocationProp& properties) {
  unsigned types = 0;
  std::memcpy(&types, &properties.requestedHandleTypes, sizeof types);
  return types;
}

CUresult CheckProperties(const CUmemAllocationProp* properties) {
  if (properties == nullptr || properties->type != CU_MEM_ALLOCATION_TYPE_PINNED ||
      properties->win32HandleMetaData != nullptr) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const unsigned types = RequestedTypes(*properties);
  if ((types & ~(kFd | kFabric)) != 0) return CUDA_ERROR_NOT_SUPPORTED;
  switch (properties->location.type) {
    case CU_MEM_LOCATION_TYPE_DEVICE:
      return State().HasDevice(properties->location.id) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
    case CU_MEM_LOCATION_TYPE_HOST:
      return types != 0 ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_NOT_SUPPORTED;
    case CU_MEM_LOCATION_TYPE_HOST_NUMA:  // As the device's attributes say.
      return CUDA_ERROR_NOT_SUPPORTED;
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

std::shared_ptr<Physical> FindHandle(CUmemGenericAllocationHandle handle, const char* caller) {
  const auto found = State().handles.find(handle);
  if (found != State().handles.end()) return found->second;
  Violation(std::string(caller) + ": handle " + Hex(handle) + " is unknown or released");
  return nullptr;
}

// The mappings that exactly make up a range; none if it has a gap or cuts one.
std::vector<RegionPtr> WholeMappings(CUdeviceptr address, size_t size) {
  auto regions = RegionsIn(address, size);
  CUdeviceptr next = address;
  for (const RegionPtr& region : regions) {
    if (region->kind != Region::Kind::kMapping || region->base != next) return {};
    next = region->end();
  }
  if (next - address != size) return {};
  return regions;
}

CUresult CheckGrant(const CUmemAccessDesc& grant, const std::vector<RegionPtr>& regions) {
  if (grant.location.type != CU_MEM_LOCATION_TYPE_DEVICE) return CUDA_ERROR_NOT_SUPPORTED;
  if (!State().HasDevice(grant.location.id)) return CUDA_ERROR_INVALID_DEVICE;
  if (grant.flags == CU_MEM_ACCESS_FLAGS_PROT_NONE) return CUDA_SUCCESS;
  if (grant.flags != CU_MEM_ACCESS_FLAGS_PROT_READ &&
      grant.flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  for (const RegionPtr& region : regions) {
    if (!region->memory->ReachableFrom(grant.location.id)) return CUDA_ERROR_INVALID_DEVICE;
  }
  return CUDA_SUCCESS;
}

CUresult Import(void* shareable, unsigned type, std::shared_ptr<Physical>& memory) {
  if (type == kFd) {
    return Physical::Import(static_cast<int>(reinterpret_cast<intptr_t>(shareable)), memory);
  }
  if (type != kFabric) return CUDA_ERROR_NOT_SUPPORTED;
  if (shareable == nullptr) return CUDA_ERROR_INVALID_VALUE;
  if (!State().config.imex) return CUDA_ERROR_NOT_PERMITTED;
  Ticket ticket{};
  std::memcpy(&ticket, shareable, sizeof ticket);
  if (ticket.kind != Ticket::Kind::kFabric) return CUDA_ERROR_INVALID_VALUE;
  return Physical::Import(ticket, memory);
}

}  // namespace

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return VmmCall("cuMemGetAllocationGranularity", [&](Driver&) {
    if (granularity == nullptr) return CUDA_ERROR_INVALID_VALUE;
    if (const CUresult error = CheckProperties(properties)) return error;
    *granularity = kGranularity;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  return VmmCall("cuMemCreate", [&](Driver& driver) {
    if (handle == nullptr || flags != 0 || size == 0 || size % kGranularity != 0) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    if (const CUresult error = CheckProperties(properties)) return error;
    const unsigned types = RequestedTypes(*properties);
    if ((types & kFabric) != 0 && !driver.config.imex) return CUDA_ERROR_NOT_PERMITTED;
    std::shared_ptr<Physical> memory;
    if (const CUresult error = Physical::Create(properties->location.id, size, types, memory)) {
      return error;
    }
    *handle = driver.NewId();
    driver.handles[*handle] = memory;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return VmmCall("cuMemRelease", [&](Driver& driver) {
    if (!FindHandle(handle, "cuMemRelease")) return CUDA_ERROR_INVALID_VALUE;
    driver.handles.erase(handle);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemExportToShareableHandle(void* shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  return VmmCall("cuMemExportToShareableHandle", [&](Driver&) {
    const auto memory = FindHandle(handle, "cuMemExportToShareableHandle");
    if (!memory || shareable == nullptr || flags != 0 || (type != kFd && type != kFabric) ||
        (memory->handle_types() & type) == 0 || memory->imported()) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    if (type == kFabric) {
      const Ticket ticket = memory->Export(Ticket::Kind::kFabric);
      std::memset(shareable, 0, sizeof(CUmemFabricHandle));
      std::memcpy(shareable, &ticket, sizeof ticket);
      return CUDA_SUCCESS;
    }
    const int fd = dup(memory->fd());  // Close-on-exec is not promised, so it is not given.
    if (fd < 0) return CUDA_ERROR_OPERATING_SYSTEM;
    *static_cast<int*>(shareable) = fd;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shareable,
                                        CUmemAllocationHandleType type) {
  return VmmCall("cuMemImportFromShareableHandle", [&](Driver& driver) {
    if (handle == nullptr) return CUDA_ERROR_INVALID_VALUE;
    std::shared_ptr<Physical> memory;
    if (const CUresult error = Import(shareable, type, memory)) return error;
    *handle = driver.NewId();
    driver.handles[*handle] = memory;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  return VmmCall("cuMemAddressReserve", [&](Driver&) {
    if (address == nullptr || flags != 0 || size == 0 || size % PageSize() != 0 ||
        hint % PageSize() != 0 || std::popcount(alignment) > 1) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    *address = Reserve(size, std::max(alignment, kGranularity), true);
    return *address != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
  });
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  return VmmCall("cuMemAddressFree", [&](Driver&) {
    const Reservation* reservation = FindReservation(address);
    if (reservation == nullptr || !reservation->by_user || reservation->base != address ||
        reservation->size != size || !RegionsIn(address, size).empty()) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    Unreserve(address);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return VmmCall("cuMemMap", [&](Driver&) {
    const auto memory = FindHandle(handle, "cuMemMap");
    if (!memory || flags != 0 || size == 0 || (address | size) % kGranularity != 0) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    const Reservation* reservation = FindReservation(address);
    if (reservation == nullptr || !reservation->by_user ||
        size > reservation->base + reservation->size - address ||
        !RegionsIn(address, size).empty()) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    if (offset != 0 || size != memory->size()) return CUDA_ERROR_NOT_SUPPORTED;
    const bool mapped = MapRegion(Region::Kind::kMapping, address, memory) != nullptr;
    return mapped ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
  });
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  return VmmCall("cuMemUnmap", [&](Driver&) {
    const auto regions = WholeMappings(address, size);
    if (regions.empty()) return CUDA_ERROR_INVALID_VALUE;
    for (const RegionPtr& region : regions) RemoveRegion(region, "cuMemUnmap");
    return CUDA_SUCCESS;
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* grants,
                        size_t count) {
  return VmmCall("cuMemSetAccess", [&](Driver&) {
    const auto regions = WholeMappings(address, size);
    if (regions.empty() || grants == nullptr || count == 0) return CUDA_ERROR_INVALID_VALUE;
    for (size_t i = 0; i < count; ++i) {
      if (const CUresult error = CheckGrant(grants[i], regions)) return error;
    }
    for (const RegionPtr& region : regions) {
      for (size_t i = 0; i < count; ++i) region->access[grants[i].location.id] = grants[i].flags;
    }
    return CUDA_SUCCESS;
  });
}
