#include "client/kernels/l2.h"

#include <algorithm>
#include <memory>

#include "client/base/variables.h"
#include "client/kernels/kernel.h"
#include "common/cuda/driver.h"
#include "common/sizes.h"

namespace mtier::kernels {
namespace {

using cuda::Api;
using cuda::Check;
using device::kGpuPageBytes;
using device::ProbeSample;

// More blocks at once would slow each other.
constexpr size_t kSamplesAtOnce = 512;
// Each stream's work queues have a cache line of their own.
constexpr uint64_t kSlotBytes = 128;

using OwnStream = std::unique_ptr<CUstream_st, PFN_cuStreamDestroy_v4000>;

// It waits for none of the program's streams.
OwnStream NewStream() {
  CUstream stream = nullptr;
  Check(Api().StreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a stream for the probe");
  return {stream, Api().StreamDestroy};
}

}  // namespace

int SmCount(int device) {
  return std::max(1, cuda::Attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT).value_or(1));
}

L2Cache& L2Cache::Of(int device) {
  static auto* const mutex = new std::mutex;
  static auto* const all = new std::map<int, L2Cache>;
  const std::lock_guard lock(*mutex);
  return all->try_emplace(device, device).first->second;
}

// Its memory is never freed, since freeing would wait for the GPU.
void L2Cache::PrepareProbe() {
  Kernel::Probe().Load(device_);
  if (samples_ == nullptr) {
    Check(Api().MemHostAlloc(reinterpret_cast<void**>(&samples_),
                             kSamplesAtOnce * sizeof(ProbeSample), CU_MEMHOSTALLOC_DEVICEMAP),
          "pin memory for the probe");
  }
  if (own_page_ == 0) Check(Api().MemAlloc(&own_page_, kGpuPageBytes), "allocate a page to probe");
  const OwnStream stream = NewStream();
  Check(Api().MemsetD8Async(own_page_, 0, kGpuPageBytes, stream.get()), "clear the page to probe");
  Check(Api().StreamSynchronize(stream.get()), "clear the page to probe");
}

ProbeTimer L2Cache::TimerFor(uint64_t memory) {
  return [this, memory](std::span<ProbeSample> samples) {
    const OwnStream stream = NewStream();
    for (size_t done = 0; done < samples.size(); done += kSamplesAtOnce) {
      const auto batch = samples.subspan(done, std::min(kSamplesAtOnce, samples.size() - done));
      std::ranges::copy(batch, samples_);
      device::ProbeArguments arguments = {reinterpret_cast<char*>(memory), samples_, 0};
      Kernel::Probe().Launch(device_, {static_cast<unsigned>(batch.size()), device::kWarp},
                             stream.get(), &arguments);
      Check(Api().StreamSynchronize(stream.get()), "probe the L2 cache");
      std::copy_n(samples_, batch.size(), batch.begin());
    }
  };
}

const Sides& L2Cache::sides() {
  const std::lock_guard lock(probing_);
  if (sides_) return *sides_;
  const int sm_count = SmCount(device_);
  const auto unclear = [&](const char* why) -> const Sides& {
    return sides_.emplace(Sides{why, std::vector<uint8_t>(sm_count)});
  };
  if (client::SwitchVariable("MTIER_PLAIN_KERNELS")) return unclear("MTIER_PLAIN_KERNELS is set");
  if (sm_count > device::kMaxSms) return unclear("the GPU has more SMs than mtier knows of");
  PrepareProbe();
  if (own_page_ % kGpuPageBytes != 0) return unclear("the GPU's memory is not in pages of 2 MiB");
  return sides_.emplace(FindSides(sm_count, TimerFor(own_page_)));
}

void L2Cache::ProbePages(uint64_t address, uint64_t bytes) {
  if (address % kGpuPageBytes != 0 || bytes < kGpuPageBytes || !sides().clear()) return;
  const std::lock_guard probing(probing_);
  std::vector<bool> found = FindPageSides(*sides_, bytes / kGpuPageBytes, TimerFor(address));
  const std::lock_guard lock(mutex_);
  page_sides_[address] = std::move(found);
}

void L2Cache::ForgetPages(uint64_t address) {
  const std::lock_guard lock(mutex_);
  page_sides_.erase(address);
}

// A stream's launches run one after another, so they can share queues. A graph may be replayed on
// any stream, so a launch that is being captured gets none.
device::WorkQueues* L2Cache::QueuesFor(CUstream stream) {
  unsigned long long id = 0;
  if (cuda::IsCapturing(stream) || Api().StreamGetId(stream, &id) != CUDA_SUCCESS) return nullptr;
  if (!queue_slots_.contains(id) && queue_slots_.size() == kGpuPageBytes / kSlotBytes)
    return nullptr;
  const uint64_t slot = queue_slots_.try_emplace(id, queue_slots_.size()).first->second;
  return reinterpret_cast<device::WorkQueues*>(own_page_ + slot * kSlotBytes);
}

void L2Cache::MakeSideAware(device::ElementwiseArguments& arguments, uint64_t address,
                            uint64_t bytes, CUstream stream, bool wrong_side) {
  const std::lock_guard lock(mutex_);
  const auto next = page_sides_.upper_bound(address);
  if (next == page_sides_.begin()) return;
  const auto& [start, pages] = *std::prev(next);
  const uint64_t first = (address - start) / kGpuPageBytes;
  const uint64_t end = (address - start + bytes - 1) / kGpuPageBytes + 1;
  if (end > pages.size() || end - first > device::kMaxPages) return;
  arguments.queues = QueuesFor(stream);
  if (arguments.queues == nullptr) return;
  arguments.mask = sides_->mask;
  arguments.first_pair_offset = RoundDown(address % kGpuPageBytes, device::kPairBytes);
  for (uint64_t page = first; page < end; ++page)
    arguments.page_sides.Set(page - first, pages[page]);
  for (uint32_t sm = 0; sm < sides_->sm_sides.size(); ++sm) {
    arguments.sm_sides.Set(sm, (sides_->sm_sides[sm] != 0) != wrong_side);
  }
}

}  // namespace mtier::kernels
