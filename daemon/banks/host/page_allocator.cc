#include "daemon/banks/host/page_allocator.h"

#include <fcntl.h>
#include <numa.h>
#include <numaif.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>
#include <future>

#include "common/failure.h"
#include "common/mapping.h"

namespace mtier::daemon {
namespace {

constexpr int kCollapseTries = 3;
constexpr uint64_t kStepBytes = 32 * kMiB;
constexpr uint32_t kMaxNodes = 1024;

Fd NewMemfd() {
  Fd memfd(memfd_create("mtier", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!memfd) FailErrno(errno, "create a segment");
  // Otherwise anyone who can see the descriptor in /proc could open it.
  if (fchmod(memfd.get(), 0600) != 0) FailErrno(errno, "protect a segment");
  return memfd;
}

void SetLength(int memfd, uint64_t size) {
  if (ftruncate(memfd, static_cast<off_t>(size)) != 0) FailErrno(errno, "size a segment");
}

void Touch(std::byte* start, uint64_t length, uint64_t stride) {
  for (uint64_t at = 0; at < length; at += stride) {
    *static_cast<volatile std::byte*>(start + at) = std::byte{0};
  }
}

// Collapsing needs one page present in each huge page, and clears the rest itself. That is over
// twice as fast as faulting small pages, and eight times as fast as collapsing them afterwards.
int Collapse(std::byte* start, uint64_t length) {
  Touch(start, length, kHugePageBytes);
  for (int attempt = 0; attempt < kCollapseTries; ++attempt) {
    if (madvise(start, length, kCollapse) == 0) return 0;
    if (errno != EAGAIN) break;
  }
  return errno;
}

int Bind(const Mapping& mapping, uint32_t node) {
  constexpr size_t kBits = 8 * sizeof(unsigned long);
  std::array<unsigned long, kMaxNodes / kBits> mask{};
  mask.at(node / kBits) = 1UL << (node % kBits);
  const long result =
      mbind(mapping.data(), mapping.size(), MPOL_BIND, mask.data(), kMaxNodes + 1, 0);
  return result == 0 ? 0 : errno;
}

template <typename Trial>
int TryOnOneHugePage(const Trial& trial) {
  const Fd memfd = NewMemfd();
  SetLength(memfd.get(), kHugePageBytes);
  return trial(Mapping(memfd.get(), kHugePageBytes));
}

}  // namespace

std::string PageAllocator::HugePageProblem() {
  const int error =
      TryOnOneHugePage([](const Mapping& page) { return Collapse(page.data(), page.size()); });
  // Having none free just now is not having none at all.
  if (error == 0 || error == ENOMEM || error == EAGAIN || error == EBUSY) return "";
  return fmt::format(
      "MADV_COLLAPSE is refused ({}); it needs Linux 6.1, and shmem_enabled not deny",
      ErrnoText(error));
}

std::string PageAllocator::NodeProblem(uint32_t node) {
  const std::filesystem::path nodes = "/sys/devices/system/node";
  const bool present = node < kMaxNodes && exists(nodes / fmt::format("node{}", node));
  if (!present && (node != 0 || exists(nodes))) {
    return fmt::format("this machine has no NUMA node {}. See numactl --hardware", node);
  }
  if (TryOnOneHugePage([node](const Mapping& page) { return Bind(page, node); }) == EINVAL) {
    return fmt::format("NUMA node {} has no memory that the daemon may use. Check its cpuset",
                       node);
  }
  return "";
}

PageAllocator::PageAllocator(MemoryBudget& budget, std::optional<uint32_t> node,
                             HugePages huge_pages)
    : budget_(budget), node_(node), huge_pages_(huge_pages) {
  if (huge_pages_ == HugePages::kAuto) huge_page_problem_ = HugePageProblem();
  if (!huge_page_problem_.empty()) huge_pages_ = HugePages::kOff;
  if (node) {
    const int error = TryOnOneHugePage([node](const Mapping& page) { return Bind(page, *node); });
    if (error != 0) mbind_problem_ = ErrnoText(error);
  }
}

void PageAllocator::Resize(Pages& pages, uint64_t size, unsigned threads) {
  if (size > pages.size) budget_.Require(size - pages.size, node_);
  if (!pages.memfd) pages.memfd = NewMemfd();
  SetLength(pages.memfd.get(), size);
  if (size > pages.size) {
    Fault(pages.memfd.get(), RoundDown(pages.size, kHugePageBytes), size, threads);
  }
  pages.size = size;
}

void PageAllocator::Fault(int memfd, uint64_t from, uint64_t to, unsigned threads) {
  const Mapping mapping(memfd, to);
  if (node_ && mbind_problem_.empty()) {
    if (const int error = Bind(mapping, *node_)) FailErrno(error, "place a segment on its node");
  }
  if (huge_pages_ == HugePages::kOff) madvise(mapping.data(), to, MADV_NOHUGEPAGE);

  std::atomic<uint64_t> next = from;
  const auto work = [&] {
    for (uint64_t at = 0; (at = next.fetch_add(kStepBytes)) < to;) {
      budget_.Fault(std::min(kStepBytes, to - at), node_, [&](uint64_t offset, uint64_t length) {
        FaultStep(mapping.data() + at + offset, length);
      });
    }
  };
  const uint64_t helpers = std::min<uint64_t>(threads, (to - from + kStepBytes - 1) / kStepBytes);
  if (helpers == 1 && !node_) return work();
  std::vector<std::future<void>> running;
  running.reserve(helpers);
  for (uint64_t i = 0; i < helpers; ++i) {
    running.push_back(std::async(std::launch::async, [&] {
      // Clearing pages is faster from their own node, and places them there if mbind is refused.
      if (node_) numa_run_on_node(static_cast<int>(*node_));
      work();
    }));
  }
  for (std::future<void>& helper : running) helper.get();
}

void PageAllocator::FaultStep(std::byte* start, uint64_t length) {
  const uint64_t whole = RoundDown(length, kHugePageBytes);
  if (huge_pages_ != HugePages::kOff && whole > 0) {
    const int error = Collapse(start, whole);
    if (error != 0 && huge_pages_ == HugePages::kOn) {
      Fail(Code::kOutOfMemory, "huge_pages is on, and the kernel has none to give ({})",
           ErrnoText(error));
    }
    if (error != 0) ++huge_page_misses_;
  }
  if (madvise(start, length, MADV_POPULATE_WRITE) == 0) return;
  if (errno == ENOMEM || errno == EFAULT) FailErrno(ENOMEM, "fault a segment");
  Touch(start, length, MachinePageBytes());  // before Linux 5.14
}

std::string PageAllocator::Detail() const {
  const char* pages = huge_pages_ == HugePages::kOff ? "small pages" : "huge pages";
  return node_ ? fmt::format("NUMA node {}, {}", *node_, pages) : pages;
}

std::vector<std::string> PageAllocator::Fallbacks() const {
  std::vector<std::string> fallbacks;
  if (!huge_page_problem_.empty()) fallbacks.push_back("small pages: " + huge_page_problem_);
  if (huge_page_misses_ > 0) {
    fallbacks.emplace_back("small pages in some segments: the kernel had no huge ones free");
  }
  if (!mbind_problem_.empty()) {
    fallbacks.push_back(fmt::format("placed by faulting on the node's CPUs: mbind is refused ({})",
                                    mbind_problem_));
  }
  return fallbacks;
}

}  // namespace mtier::daemon
