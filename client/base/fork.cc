#include "client/base/fork.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <map>

namespace mtier::client {
namespace {

struct ChildMapping {
  std::byte* mapping = nullptr;
  uint64_t size = 0;
};

// Tells when a child has gone. The child inherits a writable mapping of an empty memfd, which the
// kernel refuses to seal until the last such mapping has ended. A pipe would end too early in a
// child that closes its descriptors.
class ChildTracker {
 public:
  /// Just before the fork.
  ChildTracker() : memfd_(memfd_create("mtier-child", MFD_CLOEXEC | MFD_ALLOW_SEALING)) {
    mapping_ = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_SHARED, memfd_.get(), 0);
  }

  /// In the parent, just after it.
  void Forked() const {
    if (mapping_ != MAP_FAILED) munmap(mapping_, 1);
  }

  bool MayLive() const {
    return mapping_ == MAP_FAILED || fcntl(memfd_.get(), F_ADD_SEALS, F_SEAL_WRITE) != 0;
  }

 private:
  Fd memfd_;
  void* mapping_;
};

// None of these has a destructor: other threads may use them while the process exits.
std::mutex forking;
std::atomic<uint64_t> fork_count = 0;
std::map<int, ChildMapping>* descriptors = nullptr;
std::atomic<uint64_t> child_count = 0;
std::map<uint64_t, ChildTracker>* children = nullptr;  // by number
const ChildTracker* newest_child = nullptr;            // during its fork

void PrepareFork() {
  forking.lock();
  std::erase_if(*children, [](const auto& entry) { return !entry.second.MayLive(); });
  const bool copies = std::ranges::any_of(
      *descriptors, [](const auto& entry) { return entry.second.mapping != nullptr; });
  newest_child = copies ? &(*children)[child_count++] : nullptr;
}

void ResumeParent() {
  if (newest_child != nullptr) newest_child->Forked();
  forking.unlock();
}

void StartChild() {
  for (const auto& [fd, copied] : *descriptors) {
    if (copied.mapping != nullptr &&
        mmap(copied.mapping, copied.size, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, fd, 0) == MAP_FAILED) {
      mprotect(copied.mapping, copied.size, PROT_READ);
    }
    close(fd);
  }
  descriptors->clear();
  children->clear();
  ++fork_count;
  forking.unlock();
}

[[gnu::constructor]] void WatchForks() {
  descriptors = new std::map<int, ChildMapping>;
  children = new std::map<uint64_t, ChildTracker>;
  pthread_atfork(PrepareFork, ResumeParent, StartChild);
}

}  // namespace

uint64_t ForkCount() { return fork_count.load(std::memory_order_relaxed); }

uint64_t ChildCount() { return child_count; }

bool ChildLives(uint64_t first, uint64_t end) {
  const NoFork no_fork;
  return std::any_of(children->lower_bound(first), children->lower_bound(end),
                     [](const auto& entry) { return entry.second.MayLive(); });
}

NoFork::NoFork() : lock_(forking) {}

PrivateFd::PrivateFd(const std::function<Fd()>& open) {
  const NoFork no_fork;
  fd_ = open();
  if (fd_) descriptors->emplace(fd_.get(), ChildMapping());
}

PrivateFd& PrivateFd::operator=(PrivateFd&& other) noexcept {
  Close();
  fd_ = std::move(other.fd_);
  return *this;
}

void PrivateFd::CopyToChildren(std::byte* mapping, uint64_t size) const {
  const NoFork no_fork;
  ChildMapping& copied = descriptors->at(fd_.get());
  if (copied.mapping != nullptr) madvise(copied.mapping, copied.size, MADV_DONTFORK);
  copied = {mapping, size};
  // Inheriting the shared mapping keeps its addresses free for the private one.
  if (mapping != nullptr) madvise(mapping, size, MADV_DOFORK);
}

void PrivateFd::Close() {
  if (!fd_) return;
  const NoFork no_fork;
  descriptors->erase(fd_.get());
  fd_.Reset();
}

}  // namespace mtier::client
