#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/banks/bank.h"
#include "daemon/config/config.h"
#include "daemon/ledger/ledger.h"

namespace mtier::daemon {

class DpuBank;

/// The open banks, by number. It does not change, so any thread may read it.
class Catalog {
 public:
  /// Opens every bank. Throws Failure, with the file and line, if one cannot be.
  /// `fallbacks` are the daemon's own, which hold for every bank.
  Catalog(std::vector<BankConfig> configs, std::vector<std::string> fallbacks);

  BankId size() const { return static_cast<BankId>(banks_.size()); }
  Bank& bank(BankId id) const { return *banks_.at(id); }
  /// Null unless it is a dpu bank.
  DpuBank* far(BankId id) const;
  const std::string& name(BankId id) const { return configs_.at(id).name; }

  /// By name or number. Throws Failure with kNotFound, listing the banks there are.
  BankId Find(std::string_view text) const;

  /// The host bank nearest `numa_node`, else the first host bank, else the first bank, of those
  /// that are `usable`.
  std::optional<BankId> Choose(std::optional<uint32_t> numa_node,
                               const std::function<bool(BankId)>& usable) const;

  /// The bank's quotas at a capacity, which percentages are of.
  Ledger::Limits LimitsAt(BankId id, uint64_t capacity) const;

  /// The bank, then each that it overflows to.
  std::vector<BankId> Chain(BankId id) const;

  /// The banks that draw on the same memory as this one, which is among them.
  std::vector<BankId> Rivals(BankId id) const;

  v1::Bank Describe(BankId id, const Ledger::Account& account) const;

 private:
  std::vector<BankConfig> configs_;
  std::vector<std::string> fallbacks_;
  std::vector<std::unique_ptr<Bank>> banks_;
};

}  // namespace mtier::daemon
