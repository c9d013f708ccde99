// The broker's part in a reload, which applies all of the new configuration or none, and in other
// changes to the catalog.
#include <spdlog/spdlog.h>

#include "common/failure.h"
#include "common/gpu_uuid.h"
#include "common/text.h"
#include "daemon/banks/gpu/offline_bank.h"
#include "daemon/service/broker.h"
#include "daemon/service/revise.h"

namespace mtier::daemon {

void Broker::Reload(const Config& config) {
  const Lock resizing(resizing_);
  Catalog::Revision next = Revise(catalog_.revision(), config);
  Recovered found;
  for (BankId id = catalog_.size(); id < next.slots.size(); ++id) {
    next.slots[id].bank->Start();
    for (StoredShare& share : next.slots[id].bank->Recover())
      found.push_back({id, std::move(share)});
  }

  RequireFreeNames(found, next);

  // Nothing is refused from here on.
  for (BankId id = 0; id < catalog_.size(); ++id) {
    next.slots[id].bank->Reconfigure(next.config.banks[id].settings, next.slots[id].capacity);
  }
  const Lock lock(mutex_);
  Adopt(std::move(next));
  Restore(found);
  for (const auto& [key, segment] : shares_.names()) RecordGroups(segment);
  std::vector<BankId> overfull;
  for (BankId id = 0; id < catalog_.size(); ++id) {
    if (ledger_.account(id).leased > ledger_.account(id).capacity) overfull.push_back(id);
  }
  for (BankId place = 0; place < config.banks.size(); ++place) {
    const std::string& name = config.banks[place].name;
    if (catalog_.Find(name) == place) continue;
    spdlog::warn("bank {} is number {} now, and {} after a restart. Have programs use its name",
                 Quote(name), catalog_.Find(name), place);
  }
  roster_.AnnounceReload(overfull);
  changed_.notify_all();
}

bool Broker::BringOnline(const Catalog::Revision& basis, BankId id,
                         const std::shared_ptr<Bank>& opened) {
  const Lock resizing(resizing_);
  const Lock lock(mutex_);
  if (&basis != &catalog_.revision() || catalog_.retired(id)) return false;
  OfflineGpuBank& offline = *catalog_.offline_gpu(id);
  const BankFacts& facts = opened->facts();
  // Readers are told the bank's GPU as the share's.
  const std::string& stored_on = offline.facts().gpu_uuid;
  if (!stored_on.empty() && stored_on != facts.gpu_uuid && ledger_.account(id).shared > 0) {
    Fail(Code::kUnavailable,
         "its shares are on {}, and its device is now {}. Remove them, or restart mtierd",
         FormatGpuUuid(stored_on), FormatGpuUuid(facts.gpu_uuid));
  }
  Catalog::Revision next = basis;
  next.slots[id] = {opened, facts.capacity};
  const Ledger::Limits limits = Catalog::LimitsAt(next, id, facts.capacity);
  // Not FollowCatalog, which would undo a resize of any other bank.
  catalog_.Adopt(std::move(next));
  offline.ForwardTo(*opened);
  ledger_.SetGranularity(id, facts.granularity);
  ledger_.SetLimits(id, limits);
  return true;
}

// Of two shares with one name, one would be out of reach.
void Broker::RequireFreeNames(const Recovered& found, const Catalog::Revision& next) const {
  const Lock lock(mutex_);
  std::set<ShareKey> seen;
  for (const Stored& stored : found) {
    const ShareKey key{stored.share.record.uid, stored.share.record.name};
    if (!stored.share.damage.empty()) continue;
    if (!shares_.Find(key) && !shares_.Claimed(key) && seen.insert(key).second) continue;
    Fail(Code::kAlreadyExists,
         "bank {} has a share {} of uid {}, and so has another bank. Remove one of the two",
         Quote(next.config.banks[stored.bank].name), Quote(key.name), key.user);
  }
}

void Broker::Adopt(Catalog::Revision next) {
  catalog_.Adopt(std::move(next));
  FollowCatalog();
}

void Broker::FollowCatalog() {
  for (BankId id = 0; id < catalog_.size(); ++id) {
    const Ledger::Limits limits = catalog_.LimitsAt(id, catalog_.revision().slots[id].capacity);
    if (id < tallies_.size()) {
      catalog_.dpu(id) != nullptr ? FollowAgent(id) : ledger_.SetLimits(id, limits);
    } else {
      ledger_.AddBank(limits, catalog_.bank(id).facts().granularity);
      tallies_.emplace_back();
    }
  }
}

}  // namespace mtier::daemon
