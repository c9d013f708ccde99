#include "daemon/banks/host/host_bank.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>

#include "common/failure.h"
#include "common/mapping.h"
#include "common/threads.h"
#include "daemon/banks/host/reserve.h"

namespace mtier::daemon {
namespace {

constexpr uint64_t kDefaultReserveBytes = 256 * kMiB;
constexpr uint64_t kDefaultReservePart = 4;
constexpr unsigned kMaxFaultingThreads = 16;

// One for all host banks: they draw on the same machine.
MemoryBudget& Budget() {
  static MemoryBudget budget;
  return budget;
}

class HostSegment final : public Segment {
 public:
  HostSegment(Pages pages, Reserve& reserve) : pages_(std::move(pages)), reserve_(reserve) {}
  ~HostSegment() override {
    pages_.memfd.Reset();
    reserve_.Uncount(pages_.size);
  }

  // The client gets a description of its own, holding a shared lock. The kernel drops that lock
  // with the last descriptor or mapping made from it, in whatever process.
  Handle Export(v1::HandleType) const override {
    const std::string path = fmt::format("/proc/self/fd/{}", pages_.memfd.get());
    Fd reopened(open(path.c_str(), O_RDWR | O_CLOEXEC));
    if (!reopened) FailErrno(errno, "export a segment");
    flock(reopened.get(), LOCK_SH | LOCK_NB);
    return {.descriptor = std::move(reopened)};
  }

  bool InUse() const override {
    return flock(pages_.memfd.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  }

 private:
  Pages pages_;
  Reserve& reserve_;
};

class HostBank final : public Bank {
 public:
  HostBank(BankFacts facts, Pager::HugePages huge_pages, uint64_t reserve)
      : facts_(std::move(facts)),
        pager_(Budget(), facts_.numa_node, huge_pages),
        reserve_(pager_, reserve, facts_.capacity) {}

  const BankFacts& facts() const override { return facts_; }
  void Start() override { reserve_.Start(); }
  bool ReachableFrom(const std::string&) const override { return true; }

  std::unique_ptr<Segment> Create(uint64_t size) override {
    try {
      return std::make_unique<HostSegment>(Back(size), reserve_);
    } catch (const Failure& failure) {
      if (failure.code() != Code::kOutOfMemory || !reserve_.Drop()) throw;
    }
    return std::make_unique<HostSegment>(Back(size), reserve_);
  }

  void Shed() override { reserve_.Drop(); }

  void Describe(v1::Bank& bank) const override {
    bank.set_detail(pager_.Detail());
    bank.set_reserve_bytes(reserve_.ready_bytes());
    for (const std::string& fallback : pager_.Fallbacks()) bank.add_fallbacks(fallback);
  }

 private:
  Pages Back(uint64_t size) {
    try {
      Pages pages = reserve_.Take(size);
      pager_.Resize(pages, size, std::min(UsableCpus(), kMaxFaultingThreads));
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
  Pager pager_;
  Reserve reserve_;
};

}  // namespace

std::unique_ptr<Bank> OpenHostBank(const Table& settings) {
  BankFacts facts{.kind = v1::BANK_KIND_HOST,
                  .granularity = PageBytes(),
                  .handle_types = {v1::HANDLE_TYPE_MEMFD}};
  if (const std::optional<Setting> node = settings.Find("numa_node")) {
    facts.numa_node = node->Number();
    const std::string problem = Pager::NodeProblem(*facts.numa_node);
    if (!problem.empty()) node->Reject(problem);
  }
  const MemoryBudget::Bound memory = Budget().Smallest(facts.numa_node);
  facts.capacity =
      ReadCapacity(settings.Get("size", "25%"), facts.granularity, memory.total, memory.what);

  const Setting huge = settings.Get("huge_pages", "auto");
  const auto huge_pages = static_cast<Pager::HugePages>(huge.Choice({"auto", "on", "off"}));
  if (huge_pages == Pager::HugePages::kOn) {
    const std::string problem = Pager::HugePageProblem();
    if (!problem.empty()) huge.Reject(problem + ". Use auto");
  }

  uint64_t reserve = std::min(kDefaultReserveBytes, facts.capacity / kDefaultReservePart);
  if (const std::optional<Setting> setting = settings.Find("reserve")) {
    reserve = setting->Size(facts.capacity);
    if (RoundDown(reserve, facts.granularity) > facts.capacity) {
      setting->Reject(fmt::format("{} is more than the bank's size, {}", FormatSize(reserve),
                                  FormatSize(facts.capacity)));
    }
  }
  return std::make_unique<HostBank>(std::move(facts), huge_pages, reserve);
}

}  // namespace mtier::daemon
