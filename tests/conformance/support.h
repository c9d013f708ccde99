// Printing answers, and the steps that lead up to a question. A step that fails throws, which ends
// its group. Nothing is freed: a group's process is short-lived.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <string>

#include "tests/conformance/driver.h"

namespace conformance {

void Answer(const std::string& name, const std::string& answer);
void Answer(const std::string& name, CUresult result);
void AnswerWhether(const std::string& name, bool yes);

void Require(CUresult result, const char* step);
void Require(bool succeeded, const char* step);
#define REQUIRE(step) ::conformance::Require(step, #step)

constexpr auto kFd = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
constexpr auto kFabric = CU_MEM_HANDLE_TYPE_FABRIC;

/// The size of a plain buffer.
constexpr size_t kBuffer = size_t{2} << 20;

/// Initializes CUDA and makes the first device's primary context current.
CUcontext UseDevice();

CUmemAllocationProp DeviceProperties(unsigned handle_types);
size_t Granularity();
CUmemGenericAllocationHandle Create(size_t size, unsigned handle_types = 0);
CUdeviceptr Reserve(size_t size);
CUresult Grant(CUdeviceptr address, size_t size,
               CUmemAccess_flags access = CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
/// Reserves, maps and grants.
CUdeviceptr Map(CUmemGenericAllocationHandle handle, size_t size);
CUdeviceptr Allocate(size_t size = kBuffer);

CUstream MakeStream(unsigned flags = CU_STREAM_NON_BLOCKING);
CUevent MakeEvent();
CUevent Record(CUstream stream);

/// A shared, writable mapping of a new memfd, as a host bank's segment is.
unsigned char* SharedMemory(size_t size);
CUresult Register(void* pointer, size_t size, unsigned more_flags = 0);
inline CUdeviceptr AddressOf(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

// Both wait until they are done.
void Fill(CUdeviceptr address, size_t size, unsigned char value);
bool Holds(CUdeviceptr address, size_t size, unsigned char value);

/// The error of a call that queued work on `stream`, or else of waiting for that work.
CUresult Completed(CUresult queued, CUstream stream);

}  // namespace conformance
