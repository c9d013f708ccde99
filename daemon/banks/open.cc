#include "daemon/banks/open.h"

#include "common/failure.h"
#include "daemon/banks/disk/disk_bank.h"
#include "daemon/banks/dpu/dpu_bank.h"
#include "daemon/banks/gpu/gpu_bank.h"
#include "daemon/banks/host/host_bank.h"

namespace mtier::daemon {

std::unique_ptr<Bank> OpenBank(const BankConfig& config) {
  if (config.kind == BankKind::kGpu) return OpenGpuBank(config.settings);
  if (config.kind == BankKind::kDisk) return OpenDiskBank(config.settings, config.role);
  if (config.kind == BankKind::kDpu) return OpenDpuBank(config.settings);
  return OpenHostBank(config.settings);
}

std::string DropUnusableDefault(std::vector<BankConfig>& banks, bool start) {
  if (banks.back().role == BankRole::kConfigured) return "";
  try {
    const std::unique_ptr<Bank> trial = OpenBank(banks.back());
    if (start) trial->Start();
    return "";
  } catch (const Failure& failure) {
    banks.pop_back();
    banks.back().overflow.reset();
    return fmt::format("no disk bank to overflow to ({})", failure.what());
  }
}

}  // namespace mtier::daemon
