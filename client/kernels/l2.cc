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
// A line of the cache for each stream's tickets.
constexpr uint64_t kSlotBytes = 128;

using OwnStream = std::unique_ptr<CUstream_st, PFN_cuStreamDestroy_v4000>;

// One that waits for none of the program's.
OwnStream NewStream() {
  CUstream stream = nullptr;
  Check(Api().StreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a stream for the probe");
  return {stream, Api().StreamDestroy};
}

}  // namespace

int SmCount(int device) {
  return std::max(1, cuda::Attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT).value_or(1));
}

L2& L2::Of(int device) {
  static auto* const mutex = new std::mutex;
  static auto* const all = new std::map<int, L2>;
  const std::lock_guard lock(*mutex);
  return all->try_emplace(device, device).first->second;
}

// Nothing is given back, since freeing would wait for the GPU.
void L2::Equip() {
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

Timer L2::TimerFor(uint64_t memory) {
  return [this, memory](std::span<ProbeSample> samples) {
    const OwnStream stream = NewStream();
    for (size_t done = 0; done < samples.size(); done += kSamplesAtOnce) {
      const auto batch = samples.subspan(done, std::min(kSamplesAtOnce, samples.size() - done));
      std::ranges::copy(batch, samples_);
      device::ProbeArguments arguments = {reinterpret_cast<char*>(memory), samples_, 0};
      Kernel::Probe().Launch(device_, {static_cast<unsigned>(batch.size()), device::kWarp},
                             stream.get(), arguments);
      Check(Api().StreamSynchronize(stream.get()), "probe the L2 cache");
      std::copy_n(samples_, batch.size(), batch.begin());
    }
  };
}

const Sides& L2::sides() {
  const std::lock_guard lock(probing_);
  if (sides_) return *sides_;
  const int sm_count = SmCount(device_);
  const auto unclear = [&](const char* why) -> const Sides& {
    return sides_.emplace(Sides{why, std::vector<uint8_t>(sm_count)});
  };
  if (client::SwitchVariable("MTIER_PLAIN_KERNELS")) return unclear("MTIER_PLAIN_KERNELS is set");
  if (sm_count > device::kMostSms) return unclear("the GPU has more SMs than mtier knows of");
  Equip();
  if (own_page_ % kGpuPageBytes != 0) return unclear("the GPU's memory is not in pages of 2 MiB");
  return sides_.emplace(FindSides(sm_count, TimerFor(own_page_)));
}

void L2::ProbePages(uint64_t address, uint64_t bytes) {
  if (address % kGpuPageBytes != 0 || bytes < kGpuPageBytes || !sides().clear()) return;
  const std::lock_guard turn(probing_);
  std::vector<bool> found = FindPageSides(*sides_, bytes / kGpuPageBytes, TimerFor(address));
  const std::lock_guard lock(mutex_);
  page_sides_[address] = std::move(found);
}

void L2::ForgetPages(uint64_t address) {
  const std::lock_guard lock(mutex_);
  page_sides_.erase(address);
}

// A stream's launches run one after another, so they can share. Those of a graph may be replayed on
// any stream, and so get none.
device::Tickets* L2::TicketsFor(CUstream stream) {
  unsigned long long id = 0;
  if (cuda::IsCapturing(stream) || Api().StreamGetId(stream, &id) != CUDA_SUCCESS) return nullptr;
  if (!ticket_slots_.contains(id) && ticket_slots_.size() == kGpuPageBytes / kSlotBytes)
    return nullptr;
  const uint64_t slot = ticket_slots_.try_emplace(id, ticket_slots_.size()).first->second;
  return reinterpret_cast<device::Tickets*>(own_page_ + slot * kSlotBytes);
}

void L2::Guide(device::ElementwiseArguments& arguments, uint64_t address, uint64_t bytes,
               CUstream stream, bool wrong_side) {
  const std::lock_guard lock(mutex_);
  const auto next = page_sides_.upper_bound(address);
  if (next == page_sides_.begin()) return;
  const auto& [start, pages] = *std::prev(next);
  const uint64_t first = (address - start) / kGpuPageBytes;
  const uint64_t end = (address - start + bytes - 1) / kGpuPageBytes + 1;
  if (end > pages.size() || end - first > device::kMostPages) return;
  arguments.tickets = TicketsFor(stream);
  if (arguments.tickets == nullptr) return;
  arguments.mask = sides_->mask;
  arguments.first_pair_offset = RoundDown(address % kGpuPageBytes, device::kPairBytes);
  for (uint64_t page = first; page < end; ++page)
    arguments.page_sides.Set(page - first, pages[page]);
  for (uint32_t sm = 0; sm < sides_->sm_sides.size(); ++sm) {
    arguments.sm_sides.Set(sm, (sides_->sm_sides[sm] != 0) != wrong_side);
  }
}

}  // namespace mtier::kernels
