// Each answer is flushed at once, so that a crash loses none and a fork repeats none.
#include "tests/conformance/support.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <vector>

namespace conformance {
namespace {

std::string NameOf(CUresult result) {
  const char* name = nullptr;
  if (cu.GetErrorName(result, &name) == CUDA_SUCCESS) return name;
  return "error " + std::to_string(result);
}

}  // namespace

void Answer(const std::string& name, const std::string& answer) {
  std::printf("%s = %s\n", name.c_str(), answer.c_str());
  std::fflush(stdout);
}

void Answer(const std::string& name, CUresult result) { Answer(name, NameOf(result)); }

void AnswerWhether(const std::string& name, bool yes) { Answer(name, yes ? "yes" : "no"); }

void Require(CUresult result, const char* step) {
  if (result != CUDA_SUCCESS) throw std::runtime_error(step + (" gave " + NameOf(result)));
}

void Require(bool succeeded, const char* step) {
  if (!succeeded) throw std::runtime_error(std::string("expected ") + step);
}

CUcontext UseDevice() {
  CUcontext context = nullptr;
  REQUIRE(cu.Init(0));
  REQUIRE(cu.DevicePrimaryCtxRetain(&context, 0));
  REQUIRE(cu.CtxSetCurrent(context));
  return context;
}

CUmemAllocationProp DeviceProperties(unsigned handle_types) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
  properties.requestedHandleTypes = static_cast<CUmemAllocationHandleType>(handle_types);
  return properties;
}

size_t Granularity() {
  const auto properties = DeviceProperties(kFd);
  size_t size = 0;
  REQUIRE(cu.MemGetAllocationGranularity(&size, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  return size;
}

CUmemGenericAllocationHandle Create(size_t size, unsigned handle_types) {
  const auto properties = DeviceProperties(handle_types);
  CUmemGenericAllocationHandle handle = 0;
  REQUIRE(cu.MemCreate(&handle, size, &properties, 0));
  return handle;
}

CUdeviceptr Reserve(size_t size) {
  CUdeviceptr address = 0;
  REQUIRE(cu.MemAddressReserve(&address, size, 0, 0, 0));
  return address;
}

CUresult Grant(CUdeviceptr address, size_t size, CUmemAccess_flags access) {
  const CUmemAccessDesc grant = {{CU_MEM_LOCATION_TYPE_DEVICE, 0}, access};
  return cu.MemSetAccess(address, size, &grant, 1);
}

CUdeviceptr Map(CUmemGenericAllocationHandle handle, size_t size) {
  const CUdeviceptr address = Reserve(size);
  REQUIRE(cu.MemMap(address, size, 0, handle, 0));
  REQUIRE(Grant(address, size));
  return address;
}

CUdeviceptr Allocate(size_t size) {
  CUdeviceptr address = 0;
  REQUIRE(cu.MemAlloc(&address, size));
  return address;
}

CUstream MakeStream(unsigned flags) {
  CUstream stream = nullptr;
  REQUIRE(cu.StreamCreate(&stream, flags));
  return stream;
}

CUevent MakeEvent() {
  CUevent event = nullptr;
  REQUIRE(cu.EventCreate(&event, CU_EVENT_DISABLE_TIMING));
  return event;
}

CUevent Record(CUstream stream) {
  CUevent event = MakeEvent();
  REQUIRE(cu.EventRecord(event, stream));
  return event;
}

unsigned char* SharedMemory(size_t size) {
  const int fd = memfd_create("conformance", MFD_CLOEXEC);
  REQUIRE(fd >= 0 && ftruncate(fd, static_cast<off_t>(size)) == 0);
  void* pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  close(fd);
  REQUIRE(pointer != MAP_FAILED);
  std::memset(pointer, 0, size);
  return static_cast<unsigned char*>(pointer);
}

CUresult Register(void* pointer, size_t size, unsigned more_flags) {
  constexpr unsigned kFlags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
  return cu.MemHostRegister(pointer, size, kFlags | more_flags);
}

void Fill(CUdeviceptr address, size_t size, unsigned char value) {
  REQUIRE(Completed(cu.MemsetD8Async(address, value, size, nullptr), nullptr));
}

bool Holds(CUdeviceptr address, size_t size, unsigned char value) {
  std::vector<unsigned char> bytes(size);
  REQUIRE(cu.Memcpy(AddressOf(bytes.data()), address, size));
  return static_cast<size_t>(std::count(bytes.begin(), bytes.end(), value)) == size;
}

CUresult Completed(CUresult queued, CUstream stream) {
  return queued != CUDA_SUCCESS ? queued : cu.StreamSynchronize(stream);
}

}  // namespace conformance
