// Has a gpu bank's number until the bank can be opened. It grants nothing, and what an earlier run
// left on the GPU counts against it.
#pragma once

#include <atomic>
#include <string>
#include <utility>

#include "common/failure.h"
#include "common/mutex.h"
#include "common/protocol.h"
#include "daemon/banks/gpu/gpu_bank.h"

namespace mtier::daemon {

class OfflineGpuBank final : public Bank {
 public:
  explicit OfflineGpuBank(const Table& settings) { CheckGpuSettings(settings); }

  const BankFacts& facts() const override { return facts_; }
  void Start() override {}
  bool ReachableFrom(const std::string&) const override { return true; }
  std::unique_ptr<Segment> Create(uint64_t, const SegmentRequest&) override { Refuse(); }
  std::string CheckReady(const CallContext&) const override {
    throw Offline(Code::kUnavailable, reason());
  }
  uint64_t Measure(const Setting&) const override { Refuse(); }
  void Uncount(uint64_t size) override {
    if (Bank* opened = opened_) opened->Uncount(size);
  }
  void Describe(v1::Bank& bank) const override {
    bank.set_state("offline");
    bank.set_detail(reason());
  }

  std::string reason() const {
    const MutexLock lock(mutex_);
    return reason_;
  }
  /// Returns whether it has changed.
  bool SetReason(const std::string& reason) {
    const MutexLock lock(mutex_);
    return std::exchange(reason_, reason) != reason;
  }

  /// The GPU that its stored shares are on. Before any client connects.
  void SetGpu(const std::string& uuid) { facts_.gpu_uuid = uuid; }
  /// Inherited segments go on referring to this object after `opened` has replaced it.
  void ForwardTo(Bank& opened) { opened_ = &opened; }

 private:
  [[noreturn]] void Refuse() const {
    Fail(Code::kUnavailable, "the bank is offline: {}", reason());
  }

  BankFacts facts_{.kind = v1::BANK_KIND_GPU,
                   .most_capacity = kMaxBytes,
                   .granularity = kUsualGpuGranularity,
                   .handle_types = {v1::HANDLE_TYPE_CUDA_FABRIC, v1::HANDLE_TYPE_CUDA_IPC,
                                    v1::HANDLE_TYPE_CUDA_FD}};
  std::atomic<Bank*> opened_ = nullptr;
  mutable Mutex mutex_;
  std::string reason_ GUARDED_BY(mutex_) = "the CUDA driver has not answered yet";
};

}  // namespace mtier::daemon
