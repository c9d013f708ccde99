// All that the arena asks of CUDA. In a build without it, each function throws Failure.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "client/segments/segment.h"

namespace mtier::client {

struct GpuFacts {
  std::string uuid;
  std::optional<uint32_t> numa_node;  // the nearest
  std::string name;
  uint64_t memory_bytes = 0;
};

GpuFacts DescribeGpu(int device);

/// Runs `action` with the device's context current. Unless it `only_queues` work, it may also make
/// calls that would otherwise break a CUDA graph that is being captured.
void OnGpu(int device, const std::function<void()>& action, bool only_queues = false);

/// Host memory that every GPU can copy to and from directly. Not thread-safe.
class Pinning {
 public:
  virtual ~Pinning() = default;
  virtual Extent GpuExtent(int device, uint64_t offset) = 0;
};

/// Null if the driver refuses.
std::unique_ptr<Pinning> Pin(std::byte* memory, uint64_t size, int device, Access access);

/// What the daemon gave for a segment of a gpu bank.
struct GpuHandle {
  enum class Type { kDescriptor, kFabric, kIpc };
  Type type = Type::kDescriptor;
  int descriptor = -1;  // not consumed
  std::string_view bytes;
  std::string_view gpu_uuid;
  Access access = Access::kWritable;
};

/// Maps it for `device`, or with kHost for whichever GPU serves best.
std::unique_ptr<Segment> MapGpuSegment(std::shared_ptr<Lease> lease, uint64_t size,
                                       const GpuHandle& handle, int device);

}  // namespace mtier::client
