// Stands in for the files that call CUDA, in a build that had no headers for it.
#include "client/engines/engine.h"
#include "client/engines/fences.h"
#include "client/segments/gpu.h"

namespace mtier::client {
namespace {

[[noreturn]] void Refuse() {
  Fail(Code::kUnsupported,
       "this libmtier was built without GPU support. Build it again where the CUDA headers are");
}

class NoEngine final : public Engine {
 public:
  TransferPtr Submit(Batch&) override { Refuse(); }
};

}  // namespace

GpuFacts DescribeGpu(int) { Refuse(); }

void OnGpu(int, const std::function<void()>&, bool) { Refuse(); }

std::unique_ptr<Pinning> Pin(std::byte*, uint64_t, int, Access) { Refuse(); }

// NOLINTNEXTLINE(performance-unnecessary-value-param)
std::unique_ptr<Segment> MapGpuSegment(std::shared_ptr<Lease>, uint64_t, const GpuHandle&, int) {
  Refuse();
}

std::unique_ptr<Engine> NewCudaEngine() { return std::make_unique<NoEngine>(); }

bool IsCapturing(const Stream&) { Refuse(); }

TransferPtr Fence(const Stream&) { Refuse(); }

void MakeStreamFollow(Transfer&, const Stream&) { Refuse(); }

TransferPtr FenceDevice(const Stream&) { Refuse(); }

void AwaitDevice(const Stream&) { Refuse(); }

void NoteCapture(bool) { Refuse(); }

}  // namespace mtier::client
