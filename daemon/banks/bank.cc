#include "daemon/banks/bank.h"

#include "common/failure.h"
#include "common/sizes.h"
#include "daemon/banks/disk/disk_bank.h"
#include "daemon/banks/disk/share_file.h"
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

std::string StoredLabel(uint32_t uid, std::string_view name) { return ShareFileName(uid, name); }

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

uint64_t ReadCapacity(const Setting& size, uint64_t granularity, uint64_t most,
                      std::string_view what) {
  if (size.value.empty()) size.Reject("is missing. Give one such as 8GiB or 25%");
  const uint64_t bytes = size.Size(most);
  if (bytes < granularity) {
    size.Reject(fmt::format("{} is less than the smallest segment, {}. Is the unit missing?",
                            FormatSize(bytes), FormatSize(granularity)));
  }
  if (bytes > most) {
    size.Reject(fmt::format("{} is more than the {} {}. Make the bank smaller", FormatSize(bytes),
                            FormatSize(most), what));
  }
  return RoundDown(bytes, granularity);
}

}  // namespace mtier::daemon
