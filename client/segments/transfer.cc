#include "client/segments/transfer.h"

namespace mtier::client {

bool Transfer::Await(Deadline deadline) {
  if (ended() || Clock::now() >= deadline) return ended();
  std::unique_lock lock(mutex_);
  return changed_.wait_until(lock, deadline, [this] { return ended(); });
}

void Transfer::Then(Urgency, Callback callback) {
  std::unique_lock lock(mutex_);
  if (!ended()) return callbacks_.push_back(std::move(callback));
  lock.unlock();
  callback();
}

void Transfer::Finish() {
  Await(Deadline::max());
  if (failure() != nullptr) throw Failure(*failure());
}

void Transfer::MarkFailed(const std::exception& error) {
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  const auto* failure = dynamic_cast<const Failure*>(&error);
  failure_ = failure != nullptr ? *failure : Failure(Code::kInternal, error.what());
  failed_.store(true, std::memory_order_release);
}

void Transfer::MarkEnded() {
  std::unique_lock lock(mutex_);
  ended_.store(true, std::memory_order_release);
  changed_.notify_all();
  const std::vector<Callback> callbacks = std::move(callbacks_);
  lock.unlock();
  for (const Callback& callback : callbacks) callback();
}

void WhenAllEnded(std::vector<TransferPtr> transfers, Transfer::Callback callback) {
  // From the back: once the latest has ended, the others mostly have too.
  while (!transfers.empty() && transfers.back()->Poll()) transfers.pop_back();
  if (transfers.empty()) return callback();
  const TransferPtr last = std::move(transfers.back());
  transfers.pop_back();
  last->Then(Urgency::kWorkWaits,
             [rest = std::move(transfers), callback = std::move(callback)]() mutable {
               WhenAllEnded(std::move(rest), std::move(callback));
             });
}

}  // namespace mtier::client
