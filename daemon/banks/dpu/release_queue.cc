#include "daemon/banks/dpu/release_queue.h"

namespace mtier::daemon {
namespace {

constexpr size_t kMaxHolders = 8192;
constexpr size_t kMaxLeases = 65536;
constexpr size_t kMaxRepeats = 4096;
// Well within a frame.
constexpr int kMaxLeasesInRequest = 4096;
constexpr std::chrono::seconds kRepeatAfter{3};

}  // namespace

ReleaseQueue::Owed* ReleaseQueue::Entry(const v1::Holder& holder) {
  if (owed_.size() >= kMaxHolders && !owed_.contains(holder.id())) return nullptr;
  return &owed_.try_emplace(holder.id(), Owed{.holder = holder}).first->second;
}

void ReleaseQueue::Add(const v1::Holder& holder, uint64_t lease, bool in_doubt) {
  Owed* owed = leases_ < kMaxLeases ? Entry(holder) : nullptr;
  if (owed != nullptr && owed->leases.emplace(lease, in_doubt).second) ++leases_;
}

void ReleaseQueue::Release(const v1::Holder& holder, uint64_t lease, bool in_doubt) {
  const MutexLock lock(mutex_);
  Add(holder, lease, in_doubt);
  mutex_.Notify();
}

void ReleaseQueue::Farewell(const v1::Holder& holder) {
  const MutexLock lock(mutex_);
  if (Owed* owed = Entry(holder)) owed->farewell = true;
  mutex_.Notify();
}

std::optional<v1::AgentRequest> ReleaseQueue::Next() {
  const MutexLock lock(mutex_);
  const auto has_work = [&]() REQUIRES(mutex_) { return closed_ || !owed_.empty(); };
  while (!mutex_.Await(repeats_.empty() ? Deadline::max() : repeats_.begin()->first, has_work)) {
    const auto repeat = repeats_.extract(repeats_.begin());
    Add(repeat.mapped().first, repeat.mapped().second, false);
  }
  if (closed_) return std::nullopt;
  const Owed& owed = owed_.begin()->second;
  v1::AgentRequest request;
  *request.mutable_holder() = owed.holder;
  if (owed.farewell) {
    request.mutable_farewell();
    return request;
  }
  for (const auto& [lease, in_doubt] : owed.leases) {
    request.mutable_release()->add_lease_ids(lease);
    if (request.release().lease_ids_size() == kMaxLeasesInRequest) break;
  }
  return request;
}

void ReleaseQueue::Done(const v1::AgentRequest& request) {
  const MutexLock lock(mutex_);
  Owed& owed = owed_.at(request.holder().id());
  if (request.has_farewell()) owed.farewell = false;
  for (const uint64_t lease : request.release().lease_ids()) {
    const bool in_doubt = owed.leases.extract(lease).mapped();
    --leases_;
    if (in_doubt && repeats_.size() < kMaxRepeats) {
      repeats_.emplace(Clock::now() + kRepeatAfter, std::pair(owed.holder, lease));
    }
  }
  if (!owed.farewell && owed.leases.empty()) owed_.erase(request.holder().id());
  mutex_.Notify();
}

void ReleaseQueue::AwaitEmpty(Deadline deadline) {
  const MutexLock lock(mutex_);
  mutex_.Await(deadline, [&]() REQUIRES(mutex_) { return owed_.empty() || closed_; });
}

void ReleaseQueue::Close() {
  const MutexLock lock(mutex_);
  closed_ = true;
  mutex_.Notify();
}

bool ReleaseQueue::AwaitClose(Deadline deadline) {
  const MutexLock lock(mutex_);
  return mutex_.Await(deadline, [&]() REQUIRES(mutex_) { return closed_; });
}

}  // namespace mtier::daemon
