#include "daemon/service/catalog.h"

#include <numa.h>

#include <climits>

#include "common/failure.h"
#include "common/protocol.h"
#include "common/sizes.h"
#include "common/text.h"
#include "daemon/banks/dpu/dpu_bank.h"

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

Catalog::Catalog(std::vector<BankConfig> configs, std::vector<std::string> fallbacks)
    : configs_(std::move(configs)), fallbacks_(std::move(fallbacks)) {
  for (const BankConfig& config : configs_) banks_.push_back(OpenBank(config));
}

DpuBank* Catalog::far(BankId id) const { return dynamic_cast<DpuBank*>(&bank(id)); }

BankId Catalog::Find(std::string_view text) const {
  const std::optional<BankId> id = LookUpBank(configs_, text);
  if (!id) {
    Fail(Code::kNotFound, "there is no bank {}. Use one of: {}", Quote(text),
         ListBankNames(configs_));
  }
  return *id;
}

Ledger::Limits Catalog::LimitsAt(BankId id, uint64_t capacity) const {
  const uint64_t unit = bank(id).facts().granularity;
  const auto quota = [&](std::string_view key) {
    const std::optional<Setting> setting = configs_.at(id).settings.Find(key);
    if (!setting) return Ledger::kNoQuota;
    const uint64_t bytes = setting->Size(capacity);
    // A percentage may fall this low in a bank that has shrunk, or whose size is not known yet. It
    // then allows one segment.
    const bool unknown = capacity == 0 && setting->Size(kMaxBytes) >= unit;
    if (bytes < unit && capacity == bank(id).facts().capacity && !unknown) {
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
    if (!usable(id)) continue;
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

std::vector<BankId> Catalog::Chain(BankId id) const {
  std::vector<BankId> chain = {id};
  while (const auto next = configs_.at(chain.back()).overflow) chain.push_back(*next);
  return chain;
}

std::vector<BankId> Catalog::Rivals(BankId id) const {
  const BankFacts& own = bank(id).facts();
  std::vector<BankId> rivals;
  for (BankId other = 0; other < size(); ++other) {
    const BankFacts& facts = bank(other).facts();
    if (facts.kind != own.kind || facts.gpu_uuid != own.gpu_uuid) continue;
    if (far(id) == nullptr || &far(id)->link() == &far(other)->link()) rivals.push_back(other);
  }
  return rivals;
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
  if (const auto overflow = configs_[id].overflow) described.set_overflow_bank_id(*overflow);
  bank(id).Describe(described);
  for (const std::string& fallback : fallbacks_) described.add_fallbacks(fallback);
  return described;
}

}  // namespace mtier::daemon
