// Describes the banks and the clients, and changes the banks: trims, resizes and reloads.
#pragma once

#include "daemon/service/recovery.h"

namespace mtier::daemon {

/// Thread-safe. Refusals are thrown as Failure.
class Administration {
 public:
  struct BankFigures : BankCounters {
    uint64_t leases = 0;
    std::map<UserId, uint64_t> user_bytes;
  };

  Administration(ServiceState& state, Recovery& recovery) : state_(state), recovery_(recovery) {}

  /// Passes over the banks that the client may not use.
  v1::FindBankResponse FindBank(const Identity& client, const v1::FindBankRequest& request) const;
  /// Does not wait for an agent.
  v1::Bank Describe(BankId bank) const;
  BankFigures FiguresOf(BankId bank) const;
  /// With the arguments of those commands that `who` may see, and none if it is null.
  v1::ListClientsResponse ListClients(const Credentials* who);
  size_t CountClients() const;

  /// Returns the bytes freed.
  uint64_t Trim(const CallContext& call, const std::string& bank);
  v1::Bank Resize(const CallContext& call, const v1::ResizeRequest& request);
  /// Applies all of `config`, or throws and leaves nothing of it behind.
  void Reload(const Config& config);
  /// Puts `opened` in the place of an offline gpu bank. Returns false if `basis`, whose settings it
  /// was opened with, is no longer the catalog. Throws if it must stay offline.
  bool BringOnline(const Catalog& basis, BankId id, const std::shared_ptr<Bank>& opened);

 private:
  ServiceState& state_;
  Recovery& recovery_;
};

}  // namespace mtier::daemon
