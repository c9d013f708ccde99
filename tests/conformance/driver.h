// Whichever libcuda.so.1 the loader finds, reached as mtier reaches it: through cuGetProcAddress,
// asking for each function at the version of the type that it is cast to.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

namespace conformance {

#define CONFORMANCE_FUNCTIONS(X)         \
  X(CtxGetCurrent, 4000)                 \
  X(CtxPopCurrent, 4000)                 \
  X(CtxPushCurrent, 4000)                \
  X(CtxSetCurrent, 4000)                 \
  X(CtxSynchronize, 2000)                \
  X(DeviceCanAccessPeer, 4000)           \
  X(DeviceGet, 2000)                     \
  X(DeviceGetAttribute, 2000)            \
  X(DeviceGetCount, 2000)                \
  X(DeviceGetName, 2000)                 \
  X(DevicePrimaryCtxGetState, 7000)      \
  X(DevicePrimaryCtxRelease, 11000)      \
  X(DevicePrimaryCtxRetain, 7000)        \
  X(DriverGetVersion, 2020)              \
  X(EventCreate, 2000)                   \
  X(EventDestroy, 4000)                  \
  X(EventQuery, 2000)                    \
  X(EventRecord, 2000)                   \
  X(EventSynchronize, 2000)              \
  X(GetErrorName, 6000)                  \
  X(GraphDestroy, 10000)                 \
  X(Init, 2000)                          \
  X(IpcCloseMemHandle, 4010)             \
  X(IpcGetMemHandle, 4010)               \
  X(IpcOpenMemHandle, 11000)             \
  X(LaunchHostFunc, 10000)               \
  X(MemAddressFree, 10020)               \
  X(MemAddressReserve, 10020)            \
  X(MemAlloc, 3020)                      \
  X(MemCreate, 10020)                    \
  X(MemExportToShareableHandle, 10020)   \
  X(MemGetAllocationGranularity, 10020)  \
  X(MemGetInfo, 3020)                    \
  X(MemHostGetDevicePointer, 3020)       \
  X(MemHostRegister, 6050)               \
  X(MemHostUnregister, 4000)             \
  X(MemImportFromShareableHandle, 10020) \
  X(MemMap, 10020)                       \
  X(MemRelease, 10020)                   \
  X(MemSetAccess, 10020)                 \
  X(MemUnmap, 10020)                     \
  X(Memcpy, 4000)                        \
  X(MemcpyAsync, 4000)                   \
  X(MemsetD8Async, 3020)                 \
  X(StreamBeginCapture, 10010)           \
  X(StreamCreate, 2000)                  \
  X(StreamDestroy, 4000)                 \
  X(StreamEndCapture, 10000)             \
  X(StreamIsCapturing, 10000)            \
  X(StreamQuery, 2000)                   \
  X(StreamSynchronize, 2000)             \
  X(StreamWaitEvent, 3020)               \
  X(ThreadExchangeStreamCaptureMode, 10010)

struct Driver {
  PFN_cuGetProcAddress_v12000 GetProcAddress;
#define CONFORMANCE_MEMBER(name, version) PFN_cu##name##_v##version name;
  CONFORMANCE_FUNCTIONS(CONFORMANCE_MEMBER)
#undef CONFORMANCE_MEMBER
};

inline Driver cu;

/// Fills `cu` without initializing CUDA. Throws if the library or a function is missing.
void LoadDriver();

/// Null if the driver has no such function at that version.
void* LookUp(const char* name, int version);

}  // namespace conformance
