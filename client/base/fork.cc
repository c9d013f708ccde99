#include "client/base/fork.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <map>

#include "common/failure.h"

namespace mtier::client {
namespace {

struct Copied {
  std::byte* mapping = nullptr;
  uint64_t size = 0;
};

// None of these has a destructor: other threads may use them while the process exits.
std::mutex forking;
std::atomic<uint64_t> fork_count = 0;
std::map<int, Copied>* descriptors = nullptr;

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
  ++fork_count;
  forking.unlock();
}

[[gnu::constructor]] void WatchForks() {
  descriptors = new std::map<int, Copied>;
  pthread_atfork([] { forking.lock(); }, [] { forking.unlock(); }, StartChild);
}

}  // namespace

uint64_t ForkCount() { return fork_count.load(std::memory_order_relaxed); }

NoFork::NoFork() : lock_(forking) {}

PrivateFd::PrivateFd(const NoFork&, Fd fd) : fd_(std::move(fd)) {
  if (fd_) descriptors->emplace(fd_.get(), Copied());
}

PrivateFd& PrivateFd::operator=(PrivateFd&& other) noexcept {
  Close();
  fd_ = std::move(other.fd_);
  return *this;
}

void PrivateFd::CopyToChildren(std::byte* mapping, uint64_t size) const {
  const NoFork no_fork;
  Copied& copied = descriptors->at(fd_.get());
  if (copied.mapping != nullptr) madvise(copied.mapping, copied.size, MADV_DONTFORK);
  copied = {mapping, size};
  // Inheriting the shared mapping keeps its addresses free for the private one.
  if (mapping != nullptr) madvise(mapping, size, MADV_DOFORK);
}

PrivateFd NewEventFd(std::string_view action) {
  const NoFork no_fork;
  Fd opened(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!opened) FailErrno(errno, action);
  return {no_fork, std::move(opened)};
}

void PrivateFd::Close() {
  if (!fd_) return;
  const NoFork no_fork;
  descriptors->erase(fd_.get());
  fd_.Reset();
}

}  // namespace mtier::client
