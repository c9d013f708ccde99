// The open banks, by number, and who may use them.
//
// The catalog in use never changes: a reload makes a changed copy, as does a gpu bank that comes
// online. A bank keeps its number through all of them, and one that leaves the configuration stays,
// retired, for what it still holds.
#pragma once

#include <unistd.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/banks/bank.h"
#include "daemon/banks/gpu/offline_bank.h"
#include "daemon/ledger/ledger.h"
#include "daemon/policy/access.h"

namespace mtier::daemon {

struct Catalog {
  struct Slot {
    /// Checks the settings against the machine. Throws Failure with the file and line. With
    /// `defer_gpu`, a gpu bank starts offline, and the driver is not loaded.
    static Slot Open(const BankConfig& config, bool defer_gpu);

    bool is_offline_gpu() const { return bank == placeholder; }

    std::shared_ptr<Bank> bank;
    uint64_t capacity = 0;  // as configured
    bool retired = false;
    /// Of a gpu bank that started offline. It stays, since inherited segments refer to it.
    std::shared_ptr<OfflineGpuBank> placeholder;
  };

  /// Opens every bank, and starts none.
  static Catalog Open(Config config);

  BankId size() const { return static_cast<BankId>(slots.size()); }
  std::vector<BankId> ids() const;
  Bank& bank(BankId id) const { return *slots.at(id).bank; }
  const std::string& name(BankId id) const { return config.banks.at(id).name; }
  bool retired(BankId id) const { return slots.at(id).retired; }
  Access access() const { return {config, geteuid()}; }

  /// By name or number. Throws Failure with kNotFound, listing the banks there are.
  BankId Find(std::string_view text) const;
  /// The bank that an earlier run of the daemon knew by this name.
  std::optional<BankId> Recognise(std::string_view name, v1::BankKind kind) const;
  /// The host bank nearest `numa_node`, else the first host bank, else the first bank, of those
  /// that are `usable` and not retired.
  std::optional<BankId> Choose(std::optional<uint32_t> numa_node,
                               const std::function<bool(BankId)>& usable) const;
  /// `first`, then the banks that it overflows to and `who` may use.
  std::vector<BankId> OverflowChain(BankId first, const Credentials& who) const;
  /// The banks that draw on the same memory as this one, which is among them.
  std::vector<BankId> SharingMemoryWith(BankId id) const;

  /// The bank's quotas at a capacity, which percentages are of. Throws Failure for a quota that is
  /// too small at the configured capacity.
  Ledger::Limits LimitsAt(BankId id, uint64_t capacity) const;
  /// Brings the figures of the remote ones up to date, all at once and within a short bound.
  void Refresh(const std::vector<BankId>& banks) const;
  v1::Bank Describe(BankId id, const Ledger::Account& account) const;

  Config config;  // its banks are the slots', and overflow to those numbers
  std::vector<Slot> slots;
  std::vector<std::string> fallbacks;  // the daemon's own, which hold for every bank
};

}  // namespace mtier::daemon
