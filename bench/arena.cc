// Allocating and freeing through the C ABI, beside malloc. Run by `python -m bench`, which starts
// the daemon and turns the times into ratios.
#include <benchmark/benchmark.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <random>
#include <string_view>
#include <vector>

#include "mtier/mtier.hpp"

namespace {

// Each step frees one of this many blocks and allocates another.
constexpr size_t kWindow = 256;

struct Step {
  size_t slot;
  uint64_t size;
};

// Sizes spread evenly over the powers of two from 256 bytes to `largest`.
std::vector<Step> Steps(double largest) {
  std::mt19937_64 random(1);
  std::uniform_real_distribution<double> exponent(8, std::log2(largest));
  std::vector<Step> steps(1 << 14);
  for (Step& step : steps) {
    step = {random() % kWindow, static_cast<uint64_t>(std::exp2(exponent(random)))};
  }
  return steps;
}

struct Malloc {
  using Handle = void*;
  static Handle Allocate(uint64_t size) { return std::malloc(size); }
  static void Free(Handle handle) { std::free(handle); }
};

struct Mtier {
  using Handle = mtier_block;
  Handle Allocate(uint64_t size) const {
    Handle block = 0;
    mtier::detail::Check(mtier_allocate(client.get(), nullptr, size, nullptr, &block, nullptr));
    return block;
  }
  void Free(Handle block) const {
    mtier::detail::Check(mtier_free(client.get(), block, nullptr, 0));
  }

  mtier::Client client;
};

template <typename Allocator>
class Churn {
 public:
  Churn(const Allocator& allocator, double largest)
      : allocator_(allocator), steps_(Steps(largest)) {
    for (auto& handle : window_) handle = allocator_.Allocate(1);
    Run(4 * steps_.size());
  }
  Churn(const Churn&) = delete;
  Churn& operator=(const Churn&) = delete;
  ~Churn() noexcept(false) {  // NOLINT(bugprone-exception-escape): a failure should end the run
    for (auto handle : window_) allocator_.Free(handle);
  }

  void Run(size_t count) {
    for (size_t i = 0; i < count; ++i) {
      const Step& step = steps_[next_++ % steps_.size()];
      allocator_.Free(window_[step.slot]);
      window_[step.slot] = allocator_.Allocate(step.size);
      benchmark::DoNotOptimize(window_[step.slot]);
    }
  }
  void Time(benchmark::State& state) {
    while (state.KeepRunningBatch(kWindow)) Run(kWindow);
  }

 private:
  const Allocator& allocator_;
  const std::vector<Step> steps_;
  std::array<typename Allocator::Handle, kWindow> window_{};
  size_t next_ = 0;
};

// Larger sizes would make malloc call mmap, which would flatter mtier.
constexpr double kMixedLargest = 128 << 10;
constexpr double kCrowdedLargest = 1 << 10;

// Leaves `live` blocks, with holes among them.
void Crowd(const Mtier& mtier, size_t live) {
  const std::vector<Step> steps = Steps(kCrowdedLargest);
  std::vector<mtier_block> blocks(live + live / 4);
  for (size_t i = 0; i < blocks.size(); ++i)
    blocks[i] = mtier.Allocate(steps[i % steps.size()].size);
  std::shuffle(blocks.begin(), blocks.end(), std::mt19937_64(2));
  for (size_t i = live; i < blocks.size(); ++i) mtier.Free(blocks[i]);
}

// Under strace, any line between the two getppid calls is a system call of the warm path.
void MarkWarmPath() {
  const Mtier mtier;
  Churn churn(mtier, kMixedLargest);
  getppid();
  churn.Run(100'000);
  getppid();
}

void Measure(size_t crowd) {
  const Malloc plain;
  const Mtier mixed;
  const Mtier few;
  const Mtier many;
  Crowd(few, 1000);
  Crowd(many, crowd);
  Churn malloc_churn(plain, kMixedLargest);
  Churn mixed_churn(mixed, kMixedLargest);
  Churn few_churn(few, kCrowdedLargest);
  Churn many_churn(many, kCrowdedLargest);
  const auto add = [](const char* name, auto& churn) {
    benchmark::RegisterBenchmark(name, [&churn](benchmark::State& state) { churn.Time(state); });
  };
  add("malloc", malloc_churn);
  add("mtier", mixed_churn);
  add("few", few_churn);
  add("many", many_churn);
  benchmark::RunSpecifiedBenchmarks();
}

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  try {
    if (argc != 2) throw std::runtime_error("give the number of live blocks, or \"calls\"");
    std::string_view(argv[1]) == "calls" ? MarkWarmPath() : Measure(std::stoul(argv[1]));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "bench_arena: %s\n", error.what());
    return 1;
  }
}
