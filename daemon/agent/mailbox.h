#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "common/fd.h"
#include "mtier/v1/side.pb.h"

namespace mtier::daemon::agent {

/// A holder's side socket, with both its ends. Notices are merged into one, which stands until it
/// is answered, so that neither a stopped holder nor a lost connection loses one. Thread-safe.
class Mailbox {
 public:
  /// `noticed` is called, with no lock held, when a notice has been taken in. Throws Failure.
  explicit Mailbox(std::function<void()> noticed);

  const std::shared_ptr<const Fd>& brokers_end() const { return brokers_end_; }
  /// Readable when there is something to collect.
  int fd() const { return own_end_.get(); }

  void Collect();
  /// The descriptor that the broker has sent. Throws Failure if there was no room for it.
  Fd TakeDescriptor(uint64_t lease);

  /// What is unanswered, unless the notice numbered `sent` still is: a holder is sent one at a
  /// time, so that those it does not read cannot fill its connection.
  std::optional<v1::Notice> NoticeAfter(uint64_t sent);
  void Answered(uint64_t sequence);

 private:
  const std::function<void()> noticed_;
  std::shared_ptr<const Fd> brokers_end_;
  Fd own_end_;
  std::mutex mutex_;
  std::map<uint64_t, Fd> descriptors_;
  uint64_t asked_ = 0;
  uint64_t answered_ = 0;
  v1::Notice last_trim_;
};

}  // namespace mtier::daemon::agent
