// Older entry points that the driver still exports under their bare names, which cuda.h has since
// turned into macros for the newer ones.
#pragma once

#include <cuda.h>

#include <cstddef>

extern "C" {

CUresult DeviceGetUuid9020(CUuuid* uuid, CUdevice device) __asm__("cuDeviceGetUuid");

CUresult MemcpyBatchAsync12080(CUdeviceptr* targets, CUdeviceptr* sources, size_t* sizes,
                               size_t count, CUmemcpyAttributes* attributes, size_t* starts,
                               size_t attribute_count, size_t* failed,
                               CUstream stream) __asm__("cuMemcpyBatchAsync");
}
