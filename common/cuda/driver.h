// The CUDA driver, loaded on first use, so that one build runs with or without a GPU.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <optional>
#include <string>
#include <string_view>

namespace mtier::cuda {

// Each function is asked for at the version of the type it is called through: at a newer version
// the driver may hand out one with other arguments.
#define MTIER_CUDA_FUNCTIONS(X)          \
  X(CtxGetCurrent, 4000)                 \
  X(CtxPopCurrent, 4000)                 \
  X(CtxPushCurrent, 4000)                \
  X(CtxSynchronize, 2000)                \
  X(DeviceCanAccessPeer, 4000)           \
  X(DeviceGetAttribute, 2000)            \
  X(DeviceGetCount, 2000)                \
  X(DeviceGetName, 2000)                 \
  X(DeviceGetPCIBusId, 4010)             \
  X(DeviceGetUuid, 11040)                \
  X(DevicePrimaryCtxRetain, 7000)        \
  X(DeviceTotalMem, 3020)                \
  X(EventCreate, 2000)                   \
  X(EventQuery, 2000)                    \
  X(EventRecord, 2000)                   \
  X(GetErrorName, 6000)                  \
  X(Init, 2000)                          \
  X(IpcCloseMemHandle, 4010)             \
  X(IpcGetMemHandle, 4010)               \
  X(IpcOpenMemHandle, 11000)             \
  X(LaunchKernel, 4000)                  \
  X(MemAddressFree, 10020)               \
  X(MemAddressReserve, 10020)            \
  X(MemAlloc, 3020)                      \
  X(MemCreate, 10020)                    \
  X(MemExportToShareableHandle, 10020)   \
  X(MemFree, 3020)                       \
  X(MemGetAllocationGranularity, 10020)  \
  X(MemHostAlloc, 2020)                  \
  X(MemHostGetDevicePointer, 3020)       \
  X(MemHostRegister, 6050)               \
  X(MemHostUnregister, 4000)             \
  X(MemImportFromShareableHandle, 10020) \
  X(MemMap, 10020)                       \
  X(MemRelease, 10020)                   \
  X(MemSetAccess, 10020)                 \
  X(MemUnmap, 10020)                     \
  X(MemcpyAsync, 4000)                   \
  X(MemsetD8Async, 3020)                 \
  X(ModuleGetFunction, 2000)             \
  X(ModuleLoadData, 2000)                \
  X(PointerGetAttribute, 4000)           \
  X(StreamCreate, 2000)                  \
  X(StreamDestroy, 4000)                 \
  X(StreamGetId, 12000)                  \
  X(StreamIsCapturing, 10000)            \
  X(StreamSynchronize, 2000)             \
  X(StreamWaitEvent, 3020)               \
  X(ThreadExchangeStreamCaptureMode, 10010)

/// The driver's functions, without their "cu".
struct Driver {
#define MTIER_DECLARE(name, version) PFN_cu##name##_v##version name = nullptr;
  MTIER_CUDA_FUNCTIONS(MTIER_DECLARE)
#undef MTIER_DECLARE
  /// Null where the driver is too old.
  PFN_cuCtxRecordEvent_v12050 CtxRecordEvent = nullptr;
  PFN_cuMemcpyBatchAsync_v12080 MemcpyBatchAsync12 = nullptr;
  PFN_cuMemcpyBatchAsync_v13000 MemcpyBatchAsync13 = nullptr;
};

/// Loads and initialises the driver once. Throws Failure, saying why, where that cannot be done.
const Driver& Api();

std::string ErrorName(CUresult result);

/// Throws "cannot <action>: <error>" unless `result` is success.
void Check(CUresult result, std::string_view action);

/// Devices are this process's ordinals, which are also their CUdevice values.
int DeviceCount();
/// Throws unless `device` is one of them.
void CheckDevice(int device);
std::string DeviceUuid(int device);
/// Empty where the driver does not know the attribute.
std::optional<int> Attribute(int device, CUdevice_attribute attribute);
std::optional<int> FindDevice(std::string_view uuid);

/// In the stream's ContextScope: whether work put on it would go into a CUDA graph, or spoil one.
bool IsCapturing(CUstream stream);

/// While it lives, the device's primary context (the one PyTorch uses) is current on this thread.
/// Within another for the same device it makes no call.
class ContextScope {
 public:
  explicit ContextScope(int device);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

  CUcontext context() const { return context_; }

 private:
  CUcontext context_;
  CUcontext outer_;
  bool pushed_ = false;
};

/// While it lives, this thread may allocate, query and wait without breaking a CUDA graph that is
/// being captured. Queueing work on another stream never does.
class RelaxedCapture {
 public:
  RelaxedCapture();
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture();

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// A ContextScope and a RelaxedCapture.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : context_(device) {}

 private:
  ContextScope context_;
  RelaxedCapture relaxed_;
};

/// Runs `cleanup` in a DeviceScope, for destructors: a driver that is shutting down is no error.
template <typename Cleanup>
void CleanUp(int device, const Cleanup& cleanup) noexcept {
  try {
    const DeviceScope scope(device);
    cleanup(Api());
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace mtier::cuda
