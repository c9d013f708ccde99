#pragma once

#include <sys/eventfd.h>

#include <map>
#include <optional>
#include <set>

#include "common/mutex.h"
#include "daemon/service/client_channel.h"

namespace mtier::daemon::agent {

/// The service's channel to a client of the agent. Descriptors stay at the agent, which moves the
/// data. A notice stands until it is answered, so that a lost connection does not lose it.
class AgentChannel final : public ClientChannel {
 public:
  /// A control connection's view of the notices.
  class Subscriber {
   public:
    /// `wakeup` is an eventfd, which counts up at each notice.
    Subscriber(AgentChannel& channel, int wakeup) : channel_(channel), wakeup_(wakeup) {
      const MutexLock lock(channel.mutex_);
      channel.wakeups_.insert(wakeup);
    }
    Subscriber(const Subscriber&) = delete;
    Subscriber& operator=(const Subscriber&) = delete;
    ~Subscriber() {
      const MutexLock lock(channel_.mutex_);
      channel_.wakeups_.erase(wakeup_);
    }

    /// The unanswered notice, unless this subscriber has had it.
    std::optional<v1::Notice> Next() {
      const MutexLock lock(channel_.mutex_);
      if (!channel_.notice_ || channel_.notice_->sequence() == last_) return std::nullopt;
      last_ = channel_.notice_->sequence();
      return channel_.notice_;
    }

   private:
    AgentChannel& channel_;
    const int wakeup_;
    uint64_t last_ = 0;
  };

  bool SendNotice(const v1::Notice& notice) override {
    const MutexLock lock(mutex_);
    notice_ = notice;
    for (const int wakeup : wakeups_) eventfd_write(wakeup, 1);
    return true;
  }

  void Answered(uint64_t sequence) {
    const MutexLock lock(mutex_);
    if (notice_ && notice_->sequence() <= sequence) notice_.reset();
  }

  void SendDescriptor(LeaseId lease, Fd descriptor) override {
    const MutexLock lock(mutex_);
    descriptors_[lease] = std::move(descriptor);
  }

  /// After the service has granted the lease.
  Fd TakeDescriptor(LeaseId lease) {
    const MutexLock lock(mutex_);
    Fd descriptor = std::move(descriptors_.at(lease));
    descriptors_.erase(lease);
    return descriptor;
  }

 private:
  Mutex mutex_;
  std::optional<v1::Notice> notice_ GUARDED_BY(mutex_);
  std::set<int> wakeups_ GUARDED_BY(mutex_);
  std::map<LeaseId, Fd> descriptors_ GUARDED_BY(mutex_);
};

}  // namespace mtier::daemon::agent
