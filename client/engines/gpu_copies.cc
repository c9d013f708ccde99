#include "client/engines/gpu_copies.h"

#include <algorithm>

#include "common/cuda/driver.h"
#include "common/sizes.h"

namespace mtier::client {
namespace {

using cuda::Api;
using cuda::Check;

constexpr uint64_t kBufferBytes = 2 * kMiB;
// cuMemcpyBatchAsync saves only the cost of the calls, and driver 580 is reported to hang or crash
// on long and mixed batches (vllm-project/vllm#49276). So it gets only many small copies, each of
// which takes the link less time than a call takes the host, and few at once.
constexpr uint64_t kLargestTogether = 128 * kKiB;
constexpr size_t kLeastTogether = 32;
constexpr size_t kMostTogether = 256;

bool IsSmall(const GpuCopy& copy) {
  return copy.stored.length <= kLargestTogether && !copy.stored.pageable;
}

// False if the driver cannot, or refuses.
bool QueueTogether(std::span<const GpuCopy> copies, Direction direction, CUstream stream) {
  std::vector<CUdeviceptr> to;
  std::vector<CUdeviceptr> from;
  std::vector<size_t> lengths;
  for (const GpuCopy& copy : copies) {
    to.push_back(copy.stored.address);
    from.push_back(copy.own);
    lengths.push_back(copy.stored.length);
  }
  if (direction == Direction::kRead) to.swap(from);
  CUmemcpyAttributes attributes{};
  attributes.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
  size_t first = 0;
  size_t failed = 0;
  if (const auto call = Api().MemcpyBatchAsync13) {
    return call(to.data(), from.data(), lengths.data(), copies.size(), &attributes, &first, 1,
                stream) == CUDA_SUCCESS;
  }
  const auto older = Api().MemcpyBatchAsync12;
  return older != nullptr && older(to.data(), from.data(), lengths.data(), copies.size(),
                                   &attributes, &first, 1, &failed, stream) == CUDA_SUCCESS;
}

void QueueEach(std::span<const GpuCopy> copies, Direction direction, CUstream stream) {
  const bool write = direction == Direction::kWrite;
  for (const auto& [stored, own, on_host] : copies) {
    Check(Api().MemcpyAsync(write ? stored.address : own, write ? own : stored.address,
                            stored.length, stream),
          "copy to or from the GPU");
  }
}

}  // namespace

std::vector<GpuCopy> PlanCopies(const Batch& batch) {
  std::vector<GpuCopy> copies;
  for (const Piece& piece : batch.pieces) {
    piece.segment->CheckIntact();
    for (uint64_t done = 0; done < piece.length; done += copies.back().stored.length) {
      Extent extent = piece.segment->GpuExtent(batch.device, piece.offset + done);
      extent.length = std::min(extent.length, piece.length - done);
      copies.push_back({extent,
                        reinterpret_cast<CUdeviceptr>(piece.pointer + batch.cast.OwnBytes(done)),
                        piece.segment->host() != nullptr});
    }
  }
  return copies;
}

void QueueCopies(std::span<GpuCopy> copies, Direction direction, CUstream stream) {
  if (copies.size() < kLeastTogether) return QueueEach(copies, direction, stream);
  const auto large = std::stable_partition(copies.begin(), copies.end(), IsSmall);
  while (large - copies.begin() >= ptrdiff_t{kLeastTogether}) {
    const size_t count = std::min<size_t>(kMostTogether, large - copies.begin());
    // Copying again what a refused batch may have queued does no harm.
    if (!QueueTogether(copies.first(count), direction, stream)) break;
    copies = copies.subspan(count);
  }
  QueueEach(copies, direction, stream);
}

GpuCaster::~GpuCaster() {
  for (const auto& buffer : buffers_) {
    cuda::CleanUp(buffer.first.first, [&](const cuda::Driver& api) { api.MemFree(buffer.second); });
  }
}

void GpuCaster::Queue(std::span<const GpuCopy> copies, const Batch& batch, CUstream stream) {
  for (const GpuCopy& copy : copies) {
    if (copy.stored.pageable) {
      QueueThroughBuffer(copy, batch, stream);
    } else {
      batch.cast.Queue(batch.direction, copy.stored.address, copy.own, copy.stored.length,
                       copy.on_host, {stream, batch.device});
    }
  }
}

void GpuCaster::QueueThroughBuffer(const GpuCopy& copy, const Batch& batch, CUstream stream) {
  // Threads may share a stream, and nothing of another's may come between a cast and its copy.
  const std::lock_guard lock(mutex_);
  CUdeviceptr& buffer = buffers_[{batch.device, stream}];
  if (buffer == 0) Check(Api().MemAlloc(&buffer, kBufferBytes), "allocate a buffer for a cast");
  for (uint64_t done = 0; done < copy.stored.length; done += kBufferBytes) {
    const uint64_t length = std::min(kBufferBytes, copy.stored.length - done);
    const GpuCopy part = {{copy.stored.address + done, length}, buffer};
    if (batch.direction == Direction::kRead) QueueEach({&part, 1}, batch.direction, stream);
    batch.cast.Queue(batch.direction, buffer, copy.own + batch.cast.OwnBytes(done), length, false,
                     {stream, batch.device});
    if (batch.direction == Direction::kWrite) QueueEach({&part, 1}, batch.direction, stream);
  }
}

}  // namespace mtier::client
