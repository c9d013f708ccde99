// Opens the offline gpu banks on a thread of its own, and retries with back-off until all are open.
#pragma once

#include <atomic>
#include <functional>
#include <thread>

#include "daemon/service/service.h"

namespace mtier::daemon {

/// Thread-safe.
class GpuOpener {
 public:
  /// `opened` is called on its thread, after each bank that has come online.
  GpuOpener(Service& service, std::function<void()> opened)
      : service_(service), opened_(std::move(opened)) {}
  ~GpuOpener();

  /// Tries every offline bank at once, and waits a limited time for the outcome.
  void TryNow();
  /// Ends that wait, and the retries.
  void Stop();

 private:
  std::vector<BankId> OfflineBanks() const;
  void Run();
  void TryAll();

  Service& service_;
  const std::function<void()> opened_;
  Monitor mutex_;
  /// Calls of TryNow, and how many of them an attempt has followed.
  uint64_t asked_ GUARDED_BY(mutex_) = 0;
  uint64_t answered_ GUARDED_BY(mutex_) = 0;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace mtier::daemon
