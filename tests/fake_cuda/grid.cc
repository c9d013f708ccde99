// Warps start in a seeded order. At each atomic that changes a word another may take over, so each
// that has got so far needs a thread; but only one runs at a time, and a seed repeats a run.
#include "tests/fake_cuda/grid.h"

#include <semaphore.h>

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <thread>

#include "tests/fake_cuda/driver.h"

namespace fake_cuda {
namespace {

constexpr unsigned kLanes = 32;
constexpr size_t kResidentWarps = 32;
constexpr int kNearCycles = 200;
constexpr int kFarCycles = 400;
constexpr int kHostCycles = 2000;
constexpr int kJitter = 40;

// Unequal, and in no simple order.
bool SideOfSm(unsigned sm) { return sm * 7 % 17 < 7; }

std::vector<unsigned> Place(unsigned blocks) {
  Driver& driver = State();
  std::vector<unsigned> sms(driver.config.sms);
  std::iota(sms.begin(), sms.end(), 0);
  std::shuffle(sms.begin(), sms.end(), driver.random);
  if (driver.placement == kFakeCudaOneSide) std::erase_if(sms, SideOfSm);
  if (driver.placement == kFakeCudaOneSm) sms.resize(1);
  std::vector<unsigned> places(blocks);
  for (size_t block = 0; block < blocks; ++block) {
    places[block] =
        sms[(driver.placement == kFakeCudaAnywhere ? driver.random() : block) % sms.size()];
  }
  return places;
}

class Grid {
 public:
  Grid(WarpFunction function, const void* arguments, const std::vector<RegionPtr>& regions)
      : function_(function), arguments_(arguments), regions_(regions) {}

  void Run(unsigned blocks, unsigned threads) {
    const std::vector<unsigned> places = Place(blocks);
    for (unsigned block = 0; block < blocks; ++block) {
      for (unsigned first = 0; first < threads; first += kLanes) {
        waiting_.push_back({block, blocks, first, threads, places[block], 0, BeforeAtomic, this});
      }
    }
    std::shuffle(waiting_.begin(), waiting_.end(), State().random);
    live_.push_back(0);
    Work(0);
    for (Slot& slot : slots_) {
      if (slot.thread.joinable()) slot.thread.join();
    }
  }

 private:
  struct Slot {
    Slot() { sem_init(&turn, 0, 0); }
    void Await() {
      while (sem_wait(&turn) != 0) continue;
    }

    sem_t turn{};  // libstdc++ 12's own can lose a wake-up
    std::thread thread;
  };

  static void BeforeAtomic(Warp* warp, const void* word, bool changes) {
    auto& grid = *static_cast<Grid*>(warp->grid);
    warp->cycles += grid.Cycles(static_cast<const std::byte*>(word), warp->sm);
    if (changes) grid.Yield();
  }

  int Cycles(const std::byte* word, unsigned sm) const {
    int cycles = kHostCycles;
    for (const RegionPtr& region : regions_) {
      if (!region->OnDevice() || word < region->bytes || word >= region->bytes + region->size)
        continue;
      cycles = IsNear(*region, word - region->bytes, sm) ? kNearCycles : kFarCycles;
    }
    return cycles + static_cast<int>(State().random() % kJitter);
  }

  void Work(size_t own) {
    while (!waiting_.empty()) {
      Warp warp = waiting_.back();
      waiting_.pop_back();
      function_(arguments_, &warp);
    }
    std::erase(live_, own);
    if (!live_.empty()) HandTo(live_[State().random() % live_.size()]);
  }

  void Yield() {
    const size_t own = running_;
    size_t next = live_[State().random() % live_.size()];
    if (!waiting_.empty() && started_ < kResidentWarps) {
      live_.push_back(next = started_++);
      slots_[next].thread = std::thread([this, next] {
        slots_[next].Await();
        Work(next);
      });
    }
    if (next == own) return;
    HandTo(next);
    slots_[own].Await();
  }

  void HandTo(size_t slot) {
    running_ = slot;
    sem_post(&slots_[slot].turn);
  }

  const WarpFunction function_;
  const void* const arguments_;
  const std::vector<RegionPtr>& regions_;
  std::vector<Warp> waiting_;
  std::array<Slot, kResidentWarps> slots_;
  std::vector<size_t> live_;
  size_t started_ = 1;  // the caller's is the first
  size_t running_ = 0;
};

}  // namespace

bool IsNear(const Region& region, size_t offset, unsigned sm) {
  const uint32_t mask = State().config.l2_mask;
  if (mask == 0) return true;
  constexpr uint64_t kScramble = 0x9E3779B97F4A7C15;
  const bool page_side = (region.base + offset) / kGranularity * kScramble >> 63 != 0;
  const bool flipped = std::popcount(offset % kGranularity & mask) % 2 != 0;
  return (page_side != flipped) == SideOfSm(sm);
}

void RunGrid(WarpFunction function, const void* arguments, unsigned blocks, unsigned threads,
             const std::vector<RegionPtr>& regions) {
  Grid(function, arguments, regions).Run(blocks, threads);
}

}  // namespace fake_cuda
