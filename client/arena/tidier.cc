#include "client/arena/tidier.h"

#include "common/threads.h"

namespace mtier::client {
namespace {

// It polls, since waiting for an event would spin on the driver's lock beside the program.
constexpr auto kPause = std::chrono::milliseconds(5);

}  // namespace

Tidier::~Tidier() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

void Tidier::Wake() {
  const std::lock_guard lock(mutex_);
  wanted_ = true;
  changed_.notify_all();
  try {
    if (!thread_.joinable()) thread_ = StartThread("mtier-tidy", [this] { Run(); });
  } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): the next trim does its work
  }
}

void Tidier::Run() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return wanted_ || stopping_; });
    if (stopping_) return;
    wanted_ = false;
    lock.unlock();
    const bool more = arena_.Tidy();
    lock.lock();
    wanted_ = wanted_ || more;
    changed_.wait_for(lock, kPause, [this] { return stopping_; });
  }
}

}  // namespace mtier::client
