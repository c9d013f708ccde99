// The open banks, by number, and who may use them.
//
// A reload makes a new revision, as does a gpu bank that comes online. A bank keeps its number
// through all of them, and one that leaves the configuration stays, retired, for what it still
// holds. No revision is ever destroyed, so any thread may read at any time, and keep the references
// that it is given.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/banks/bank.h"
#include "daemon/config/config.h"
#include "daemon/ledger/ledger.h"
#include "daemon/policy/access.h"

namespace mtier::daemon {

class DpuBank;
class OfflineGpuBank;

class Catalog {
 public:
  struct Slot {
    std::shared_ptr<Bank> bank;
    uint64_t capacity = 0;  // as configured
    bool retired = false;
  };

  struct Revision {
    Config config;  // its banks are the slots', and overflow to those numbers
    std::vector<Slot> slots;
  };

  /// Opens every bank. Throws Failure, with the file and line, if one cannot be.
  /// `fallbacks` are the daemon's own, which hold for every bank.
  Catalog(Config config, std::vector<std::string> fallbacks);

  BankId size() const { return static_cast<BankId>(revision().slots.size()); }
  Bank& bank(BankId id) const { return *revision().slots.at(id).bank; }
  /// Null unless it is a dpu bank.
  DpuBank* dpu(BankId id) const;
  /// Null unless it is a gpu bank that has not been opened yet. Once open, it stays so.
  OfflineGpuBank* offline_gpu(BankId id) const;
  const std::vector<BankId>& dpu_banks() const { return now_.load()->dpu_banks; }
  const BankConfig& config(BankId id) const { return revision().config.banks.at(id); }
  const std::string& name(BankId id) const { return config(id).name; }
  bool retired(BankId id) const { return revision().slots.at(id).retired; }
  const Access& access() const { return now_.load()->access; }
  const Revision& revision() const { return now_.load()->revision; }

  /// By name or number. Throws Failure with kNotFound, listing the banks there are.
  BankId Find(std::string_view text) const;
  /// The bank that an earlier run of the daemon knew so.
  std::optional<BankId> Recognise(std::string_view name, v1::BankKind kind) const;

  /// The host bank nearest `numa_node`, else the first host bank, else the first bank, of those
  /// that are `usable` and not retired.
  std::optional<BankId> Choose(std::optional<uint32_t> numa_node,
                               const std::function<bool(BankId)>& usable) const;

  /// The bank's quotas at a capacity, which percentages are of.
  Ledger::Limits LimitsAt(BankId id, uint64_t capacity) const {
    return LimitsAt(revision(), id, capacity);
  }
  /// Throws Failure for a quota that is too small at the configured capacity.
  static Ledger::Limits LimitsAt(const Revision& revision, BankId id, uint64_t capacity);

  /// The bank, then each that it overflows to.
  std::vector<BankId> Chain(BankId id) const;

  /// The banks that draw on the same memory as this one, which is among them.
  std::vector<BankId> Rivals(BankId id) const;

  v1::Bank Describe(BankId id, const Ledger::Account& account) const;

  /// One thread at a time. `next` has at least the present banks, at their numbers.
  void Adopt(Revision next);

 private:
  struct Adopted {
    Revision revision;
    Access access;
    std::vector<BankId> dpu_banks;
  };

  const std::vector<std::string> fallbacks_;
  std::deque<Adopted> history_;
  std::atomic<const Adopted*> now_ = nullptr;
};

}  // namespace mtier::daemon
