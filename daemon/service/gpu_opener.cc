#include "daemon/service/gpu_opener.h"

#include <spdlog/spdlog.h>

#include "common/sizes.h"
#include "common/text.h"
#include "daemon/banks/gpu/probe.h"

namespace mtier::daemon {
namespace {

constexpr std::chrono::milliseconds kFirstGpuRetry{250};
constexpr std::chrono::milliseconds kSlowestGpuRetry{30'000};
// Well within the 30 s for which a client waits for a restart or a reload.
constexpr std::chrono::seconds kGpuAttemptWait{15};

}  // namespace

GpuOpener::~GpuOpener() {
  Stop();
  if (thread_.joinable()) thread_.join();
}

void GpuOpener::TryNow() {
  if (OfflineBanks().empty()) return;
  const MutexLock lock(mutex_);
  if (!thread_.joinable()) thread_ = std::thread(&GpuOpener::Run, this);
  const uint64_t mine = ++asked_;
  mutex_.Notify();
  mutex_.Await(Clock::now() + kGpuAttemptWait,
               [&]() REQUIRES(mutex_) { return stopping_ || answered_ >= mine; });
}

void GpuOpener::Stop() {
  const MutexLock lock(mutex_);
  stopping_ = true;
  mutex_.Notify();
}

std::vector<BankId> GpuOpener::OfflineBanks() const {
  const auto catalog = service_.catalog();
  std::vector<BankId> banks = catalog->ids();
  std::erase_if(banks, [&](BankId id) {
    return !catalog->slots[id].is_offline_gpu() || catalog->retired(id);
  });
  return banks;
}

void GpuOpener::Run() {
  const MutexLock lock(mutex_);
  for (auto pause = kFirstGpuRetry; !stopping_;) {
    const uint64_t asked = asked_;
    pause = asked > answered_ ? kFirstGpuRetry : std::min(2 * pause, kSlowestGpuRetry);
    {
      const MutexUnlock unlock(mutex_);
      TryAll();
    }
    answered_ = asked;
    mutex_.Notify();
    mutex_.Await(OfflineBanks().empty() ? Deadline::max() : Clock::now() + pause,
                 [&]() REQUIRES(mutex_) { return stopping_ || asked_ > answered_; });
  }
}

void GpuOpener::TryAll() {
  const std::vector<BankId> banks = OfflineBanks();
  if (banks.empty()) return;
  const GpuProbe probe = ProbeGpus(stopping_);
  for (const BankId id : banks) {
    const auto catalog = service_.catalog();
    if (stopping_ || catalog->retired(id)) continue;
    const std::string name = Quote(catalog->name(id));
    try {
      if (!probe.problem.empty()) throw Failure(Code::kUnavailable, probe.problem);
      const std::shared_ptr<Bank> bank =
          OpenProbedGpuBank(catalog->config.banks[id].settings, probe.uuids);
      bank->Start();
      if (!service_.admin.BringOnline(*catalog, id, bank)) continue;
      spdlog::info("bank {} is online, with {}", name, FormatSize(bank->facts().capacity));
      opened_();
    } catch (const std::exception& error) {
      const bool is_news = catalog->slots[id].placeholder->SetReason(error.what());
      if (is_news) spdlog::warn("bank {} is offline: {}", name, error.what());
    }
  }
}

}  // namespace mtier::daemon
