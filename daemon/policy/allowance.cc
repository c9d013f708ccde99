#include "daemon/policy/allowance.h"

#include "common/failure.h"
#include "common/sizes.h"

namespace mtier::daemon {

Allowance::Portion::Portion(Allowance& allowance, ClientId client, uint64_t bytes,
                            Deadline deadline, const std::function<bool()>& cancelled)
    : allowance_(allowance), client_(client), bytes_(bytes > kSmallBytes ? bytes : 0) {
  if (bytes_ == 0) return;
  const auto fits = [&] {
    const auto own = allowance.taken_by_.find(client);
    return allowance.taken_ + bytes <= allowance.in_all_ &&
           (own == allowance.taken_by_.end() || own->second + bytes <= allowance.for_client_);
  };
  std::unique_lock lock(allowance.mutex_);
  while (!fits()) {
    const uint64_t taken = allowance.taken_;
    lock.unlock();
    if (Clock::now() >= deadline || cancelled()) {
      Fail(Code::kUnavailable, "no room for a message of {}: mtierd is busy with {}. Try again",
           FormatSize(bytes), FormatSize(taken));
    }
    lock.lock();
    allowance.freed_.wait_for(lock, kWaitSlice, fits);
  }
  allowance.taken_ += bytes;
  allowance.taken_by_[client] += bytes;
}

Allowance::Portion::~Portion() {
  if (bytes_ == 0) return;
  const std::lock_guard lock(allowance_.mutex_);
  allowance_.taken_ -= bytes_;
  if ((allowance_.taken_by_[client_] -= bytes_) == 0) allowance_.taken_by_.erase(client_);
  allowance_.freed_.notify_all();
}

}  // namespace mtier::daemon
