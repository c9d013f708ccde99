#include "daemon/banks/host/host_bank.h"

#include <fcntl.h>

#include <atomic>
#include <cerrno>
#include <thread>

#include "common/failure.h"
#include "common/mapping.h"
#include "common/threads.h"
#include "daemon/banks/file_locks.h"
#include "daemon/banks/host/reserve.h"
#include "daemon/config/config.h"

namespace mtier::daemon {
namespace {

constexpr uint64_t kDefaultReserveBytes = 256 * kMiB;
constexpr uint64_t kDefaultReservePart = 4;
constexpr unsigned kMaxFaultingThreads = 16;
constexpr std::chrono::milliseconds kSealWait{200};
constexpr std::chrono::milliseconds kSealPause{5};

uint64_t MeasureHost(const Setting& size, const BankFacts& facts) {
  const MemoryBudget::Bound memory = MemoryBudget::OfMachine().Smallest(facts.numa_node);
  return ReadCapacity(size, facts.granularity, memory.total, memory.what);
}

uint64_t ReserveTarget(const std::optional<Setting>& setting, uint64_t capacity) {
  return setting ? setting->Size(capacity)
                 : std::min(kDefaultReserveBytes, capacity / kDefaultReservePart);
}

class HostSegment final : public Segment {
 public:
  HostSegment(Pages pages, Reserve& reserve) : pages_(std::move(pages)), reserve_(reserve) {}
  ~HostSegment() override {
    pages_.memfd.Reset();
    reserve_.Uncount(pages_.size);
  }

  Handle Export(v1::HandleType) const override {
    return {.descriptor = ForHolder(Reopen(pages_.memfd, sealed_ ? O_RDONLY : O_RDWR))};
  }

  void Seal() override {
    constexpr int kSeals = F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;
    const auto seal = [this] {
      return fcntl(pages_.memfd.get(), F_ADD_SEALS, kSeals) == 0 ? 0 : errno;
    };
    int error = seal();
    // A child that the publisher has just forked maps it for a moment more.
    for (const Deadline give_up = Clock::now() + kSealWait;
         error == EBUSY && Clock::now() < give_up;) {
      std::this_thread::sleep_for(kSealPause);
      error = seal();
    }
    if (error == EBUSY) {
      Fail(Code::kUnsupported,
           "cannot seal the segment: it is still mapped, or pinned for a device. Unregister and "
           "unmap it, in forked children too, and publish again");
    }
    // The lease's holder can add seals too, and F_SEAL_SEAL shuts out any more.
    if (error == EPERM && (fcntl(pages_.memfd.get(), F_GET_SEALS) & kSeals) != kSeals) {
      Fail(Code::kUnsupported,
           "cannot seal the segment: its holder has set F_SEAL_SEAL. Publish a new lease");
    }
    if (error != 0 && error != EPERM) FailErrno(error, "seal the segment");
    sealed_ = true;
  }

  bool InUse() const override { return IsHeld(pages_.memfd); }

 private:
  Pages pages_;
  Reserve& reserve_;
  std::atomic<bool> sealed_ = false;
};

class HostBank final : public Bank {
 public:
  HostBank(BankFacts facts, PageAllocator::HugePages huge_pages, std::optional<Setting> reserve)
      : facts_(std::move(facts)),
        reserve_setting_(std::move(reserve)),
        allocator_(MemoryBudget::OfMachine(), facts_.numa_node, huge_pages),
        reserve_(allocator_, ReserveTarget(reserve_setting_, facts_.capacity), facts_.capacity) {}

  const BankFacts& facts() const override { return facts_; }
  void Start() override { reserve_.Start(); }
  bool ReachableFrom(const std::string&) const override { return true; }

  std::unique_ptr<Segment> Create(uint64_t size, const SegmentRequest&) override {
    try {
      return std::make_unique<HostSegment>(Allocate(size), reserve_);
    } catch (const Failure& failure) {
      if (failure.code() != Code::kOutOfMemory || !reserve_.Drop()) throw;
    }
    return std::make_unique<HostSegment>(Allocate(size), reserve_);
  }

  uint64_t Measure(const Setting& size) const override { return MeasureHost(size, facts_); }

  void Resize(uint64_t capacity) override {
    reserve_.Resize(ReserveTarget(reserve_setting_, capacity), capacity);
  }

  void Reconfigure(const Table& settings, uint64_t capacity) override {
    reserve_setting_ = settings.Find("reserve");
    Resize(capacity);
  }

  void Count(uint64_t size) override { reserve_.Count(size); }
  void Uncount(uint64_t size) override { reserve_.Uncount(size); }
  void Shed() override { reserve_.Drop(); }

  void Describe(v1::Bank& bank) const override {
    bank.set_detail(allocator_.Detail());
    bank.set_reserve_bytes(reserve_.ready_bytes());
    for (const std::string& fallback : allocator_.Fallbacks()) bank.add_fallbacks(fallback);
  }

 private:
  Pages Allocate(uint64_t size) {
    try {
      Pages pages = reserve_.Take(size);
      allocator_.Resize(pages, size, std::min(UsableCpus(), kMaxFaultingThreads));
      // Shrinking would leave a GPU on the old pages, and growing would escape the ledger.
      if (fcntl(pages.memfd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
        FailErrno(errno, "seal a segment");
      }
      return pages;
    } catch (...) {
      reserve_.Uncount(size);
      throw;
    }
  }

  BankFacts facts_;
  std::optional<Setting> reserve_setting_;
  PageAllocator allocator_;
  Reserve reserve_;
};

}  // namespace

std::unique_ptr<Bank> OpenHostBank(const Table& settings) {
  BankFacts facts{.kind = v1::BANK_KIND_HOST,
                  .granularity = MachinePageBytes(),
                  .handle_types = {v1::HANDLE_TYPE_MEMFD}};
  if (const std::optional<Setting> node = settings.Find("numa_node")) {
    facts.numa_node = node->Number();
    const std::string problem = PageAllocator::NodeProblem(*facts.numa_node);
    if (!problem.empty()) node->Reject(problem);
  }
  facts.most_capacity = MemoryBudget::OfMachine().Smallest(facts.numa_node).total;
  facts.capacity = MeasureHost(settings.Get("size", kDefaultHostSize), facts);

  const Setting huge = settings.Get("huge_pages", "auto");
  const auto huge_pages = static_cast<PageAllocator::HugePages>(huge.Choice({"auto", "on", "off"}));
  if (huge_pages == PageAllocator::HugePages::kOn) {
    const std::string problem = PageAllocator::HugePageProblem();
    if (!problem.empty()) huge.Reject(problem + ". Use auto");
  }

  const std::optional<Setting> reserve = settings.Find("reserve");
  const uint64_t target = ReserveTarget(reserve, facts.capacity);
  if (reserve && RoundDown(target, facts.granularity) > facts.capacity) {
    reserve->Reject(fmt::format("{} is more than the bank's size, {}", FormatSize(target),
                                FormatSize(facts.capacity)));
  }
  return std::make_unique<HostBank>(std::move(facts), huge_pages, reserve);
}

}  // namespace mtier::daemon
