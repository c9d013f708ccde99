// The staged pipeline, over a store that takes a GPU's memory as UCX with CUDA does.
#include <cstring>

#include "client/engines/cpu_engine.h"
#include "client/engines/staged_engine.h"
#include "tests/client/bytes.h"
#include "tests/fake_cuda/test_support.h"

namespace mtier::client {
namespace {

constexpr uint64_t kChunk = 2 * kPageBytes;
constexpr uint64_t kSize = 2 * kChunk + 100;

// As an agent: it works out the checksums of what the CPU could not read.
class DirectStore final : public Store {
 public:
  std::string bytes = std::string(3 * kChunk, '\0');
  std::atomic<int> direct_requests = 0;

  const Traits& traits() const override { return traits_; }

  void ReadAt(std::span<const PageRange> ranges, std::span<std::byte> to,
              std::optional<uint64_t> digest) override {
    std::vector<Checksum> found(to.size() / kPageBytes);
    ChecksumPages(At(ranges), found);
    if (digest && *digest != Digest(found)) Fail(Code::kDataLoss, "damaged");
    std::memcpy(digest ? Backing(to.data()) : to.data(), At(ranges), to.size());
  }

  void WriteAt(std::span<const PageRange> ranges, std::span<const std::byte> from,
               std::span<Checksum> checksums, bool agent_computes) override {
    std::memcpy(At(ranges), agent_computes ? Backing(from.data()) : from.data(), from.size());
    if (agent_computes) ChecksumPages(At(ranges), checksums);
  }

 private:
  std::byte* At(std::span<const PageRange> ranges) {
    return reinterpret_cast<std::byte*>(&bytes.at(ranges.front().offset));
  }
  void* Backing(const std::byte* pointer) {
    CUcontext context = nullptr;
    EXPECT_OK(cuCtxGetCurrent(&context));
    EXPECT_NE(context, nullptr) << "UCX needs one";
    ++direct_requests;
    return fake_cuda_backing(reinterpret_cast<CUdeviceptr>(pointer));
  }

  const Traits traits_ = {.place = "the model", .takes_gpu_memory = true};
};

using GpuDirect = fake_cuda::test::OnDevice;

TEST_F(GpuDirect, WholeChunksSkipTheStagingAndAreStillChecked) {
  auto owned = std::make_unique<DirectStore>();
  DirectStore& store = *owned;
  StagedSegment segment(nullptr, store.bytes.size(), StagedSegment::Purpose::kBlocks,
                        std::move(owned));
  CpuEngine host(1);
  StagedEngine engine({.workers = 2, .chunk_bytes = kChunk}, host, host);
  const CUdeviceptr address = fake_cuda::test::Allocate(kSize);
  const std::span on_gpu(static_cast<char*>(fake_cuda_backing(address)), kSize);
  const auto succeeds = [&](Direction direction) {
    Batch batch{.direction = direction,
                .device = 0,
                .pieces = {{&segment, 0, reinterpret_cast<std::byte*>(address), kSize, true}}};
    const TransferPtr transfer = engine.Submit(batch);
    return transfer->Await(Deadline::max()) && transfer->failure() == nullptr;
  };

  const std::string pattern = test::Pattern(kSize, 1);
  std::ranges::copy(pattern, on_gpu.begin());
  EXPECT_TRUE(succeeds(Direction::kWrite));
  std::ranges::fill(on_gpu, '-');
  EXPECT_TRUE(succeeds(Direction::kRead));
  EXPECT_TRUE(std::ranges::equal(on_gpu, pattern));
  EXPECT_EQ(store.direct_requests, 4);
  store.bytes[5] ^= 1;
  EXPECT_FALSE(succeeds(Direction::kRead));
  EXPECT_OK(cuMemFree(address));
}

}  // namespace
}  // namespace mtier::client
