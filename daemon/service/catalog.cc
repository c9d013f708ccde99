#include "daemon/service/catalog.h"

#include <numa.h>

#include <climits>
#include <numeric>

#include "common/failure.h"
#include "common/protocol.h"
#include "common/sizes.h"
#include "common/text.h"
#include "daemon/banks/open.h"

namespace mtier::daemon {
namespace {

// On the kernel's scale a node is 10 from itself and more from any other. A bank bound to no node
// may have its pages anywhere, so it ranks just behind one bound to the right node.
constexpr int kSameNode = 10;
constexpr int kUnbound = 11;

int Distance(std::optional<uint32_t> from, std::optional<uint32_t> to) {
  if (!from || from == to) return kSameNode;
  if (!to) return kUnbound;
  const bool known = *from <= static_cast<uint32_t>(numa_max_node());
  const int distance = known ? numa_distance(static_cast<int>(*from), static_cast<int>(*to)) : 0;
  return distance > 0 ? distance : INT_MAX - 1;
}

}  // namespace

Catalog::Slot Catalog::Slot::Open(const BankConfig& config, bool defer_gpu) {
  Slot slot;
  if (defer_gpu && config.kind == BankKind::kGpu) {
    slot.bank = slot.placeholder = std::make_shared<OfflineGpuBank>(config.settings);
  } else {
    slot.bank = OpenBank(config);
  }
  slot.capacity = slot.bank->facts().capacity;
  return slot;
}

Catalog Catalog::Open(Config config) {
  Catalog catalog{std::move(config)};
  for (const BankConfig& bank : catalog.config.banks) {
    catalog.slots.push_back(Slot::Open(bank, catalog.config.retry_gpus));
  }
  return catalog;
}

std::vector<BankId> Catalog::ids() const {
  std::vector<BankId> all(size());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

BankId Catalog::Find(std::string_view text) const {
  const std::vector<BankConfig>& banks = config.banks;
  const std::optional<BankId> id = LookUpBank(banks, text);
  if (!id) {
    Fail(Code::kNotFound, "there is no bank {}. Use one of: {}", Quote(text), ListBankNames(banks));
  }
  // Another may have taken a retired bank's name.
  for (BankId later = *id + 1; retired(*id) && later < banks.size(); ++later) {
    if (!retired(later) && Lower(banks[later].name) == Lower(Trim(text))) return later;
  }
  return *id;
}

std::optional<BankId> Catalog::Recognise(std::string_view name, v1::BankKind kind) const {
  const std::string wanted = Lower(name);
  std::optional<BankId> found;
  for (BankId id = 0; id < size() && (!found || retired(*found)); ++id) {
    if (bank(id).facts().kind == kind && Lower(this->name(id)) == wanted) found = id;
  }
  return found;
}

Ledger::Limits Catalog::LimitsAt(BankId id, uint64_t capacity) const {
  const Slot& slot = slots.at(id);
  if (slot.retired) return {};
  const uint64_t unit = slot.bank->facts().granularity;
  const auto quota = [&](std::string_view key) {
    const std::optional<Setting> setting = config.banks[id].settings.Find(key);
    if (!setting) return Ledger::kNoQuota;
    const uint64_t bytes = setting->Size(capacity);
    // A percentage may fall this low in a bank that has shrunk, or whose size is not known yet. It
    // then allows one segment.
    const bool unknown = capacity == 0 && setting->Size(kMaxBytes) >= unit;
    if (bytes < unit && capacity == slot.capacity && !unknown) {
      setting->Reject(fmt::format(
          "{} is less than the smallest segment, {}. Give more, or remove it to have no quota",
          FormatSize(bytes), FormatSize(unit)));
    }
    return std::max(unit, RoundDown(bytes, unit));
  };
  return {capacity, quota("client_quota"), quota("user_quota")};
}

std::optional<BankId> Catalog::Choose(std::optional<uint32_t> numa_node,
                                      const std::function<bool(BankId)>& usable) const {
  std::optional<BankId> best;
  int least = INT_MAX;
  for (BankId id = 0; id < size(); ++id) {
    if (retired(id) || !usable(id)) continue;
    if (!best) best = id;
    const BankFacts& facts = bank(id).facts();
    if (facts.kind != v1::BANK_KIND_HOST) continue;
    if (const int distance = Distance(numa_node, facts.numa_node); distance < least) {
      best = id;
      least = distance;
    }
  }
  return best;
}

std::vector<BankId> Catalog::OverflowChain(BankId first, const Credentials& who) const {
  std::vector<BankId> chain = {first};
  for (auto next = config.banks.at(first).overflow; next; next = config.banks[*next].overflow) {
    if (access().Admits(who, *next)) chain.push_back(*next);
  }
  return chain;
}

std::vector<BankId> Catalog::SharingMemoryWith(BankId id) const {
  const BankFacts& own = bank(id).facts();
  std::vector<BankId> banks = ids();
  std::erase_if(banks, [&](BankId other) {
    const BankFacts& facts = bank(other).facts();
    return facts.kind != own.kind || facts.gpu_uuid != own.gpu_uuid || facts.agent != own.agent;
  });
  return banks;
}

void Catalog::Refresh(const std::vector<BankId>& banks) const {
  const Deadline began = Clock::now();
  for (const BankId id : banks) bank(id).BeginRefresh(began);
  for (const BankId id : banks) bank(id).AwaitRefresh(began);
}

v1::Bank Catalog::Describe(BankId id, const Ledger::Account& account) const {
  v1::Bank described;
  described.set_id(id);
  described.set_name(name(id));
  described.set_kind(bank(id).facts().kind);
  described.set_state("ready");
  described.set_capacity_bytes(account.capacity);
  described.set_leased_bytes(account.leased);
  described.set_shared_bytes(account.shared);
  described.set_available_bytes(account.available());
  described.set_peak_bytes(account.peak);
  if (const auto overflow = config.banks[id].overflow) described.set_overflow_bank_id(*overflow);
  bank(id).Describe(described);
  if (retired(id)) {
    described.set_state("retired");
    described.set_capacity_bytes(0);
    described.set_available_bytes(0);
  }
  for (const std::string& fallback : fallbacks) described.add_fallbacks(fallback);
  return described;
}

}  // namespace mtier::daemon
