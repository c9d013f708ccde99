#include "daemon/service/revise.h"

#include <algorithm>

#include "common/failure.h"
#include "common/text.h"

namespace mtier::daemon {
namespace {

constexpr char kNeedsRestart[] = "cannot change while mtierd runs. Restart it instead";

// The same for any two ways to write one thing.
std::string Meaning(const Setting& setting) {
  if (setting.key == "path") return ReadDirectory(setting);
  if (setting.key == "encrypt")
    return setting.value != Setting::Value("") && !setting.Boolean() ? "false" : "";
  if (setting.key == "token_file") return setting.Text();
  return Lower(setting.Text()) == "auto" ? "" : Lower(setting.Text());
}

// The first that differs, of those that are fixed once a bank or a listener is open.
std::optional<Setting> FixedChange(const Table& before, const Table& after) {
  static constexpr std::array<std::string_view, 8> kFree = {
      "name", "kind", "size", "overflow", "client_quota", "user_quota", "reserve", kListKey};
  for (const Table* table : {&after, &before}) {
    for (const Setting& setting : table->settings()) {
      if (std::ranges::count(kFree, setting.key) > 0) continue;
      Setting now = after.Get(setting.key, "");
      if (Meaning(before.Get(setting.key, "")) != Meaning(now)) return now;
    }
  }
  return std::nullopt;
}

std::optional<Setting> FixedChange(const BankConfig& before, const BankConfig& after) {
  if (before.kind != after.kind) return after.settings.Get("kind", "");
  return FixedChange(before.settings, after.settings);
}

void RequireSame(std::string_view name, const std::optional<Table>& before,
                 const std::optional<Table>& after) {
  if (before.has_value() != after.has_value()) {
    Fail(Code::kInvalidArgument, "whether there is [{}] {}", name, kNeedsRestart);
  }
  if (!before) return;
  if (const auto change = FixedChange(*before, *after)) change->Reject(kNeedsRestart);
}

void RequireSameListeners(const Config& before, const Config& after) {
  if (before.socket != after.socket) Fail(Code::kInvalidArgument, "socket {}", kNeedsRestart);
  if (before.socket_mode != after.socket_mode) {
    Fail(Code::kInvalidArgument, "socket_mode {}", kNeedsRestart);
  }
  RequireSame("agent", before.agent, after.agent);
  RequireSame("metrics", before.metrics, after.metrics);
}

// The number of the open bank that `wanted` is, if it is one.
std::optional<BankId> Match(const Catalog& now, const BankConfig& wanted) {
  std::optional<BankId> match;
  for (BankId id = 0; id < now.slots.size(); ++id) {
    const BankConfig& open = now.config.banks[id];
    if (open.role == BankRole::kAbsent) continue;
    if (Lower(open.name) == Lower(wanted.name)) {
      // Its device or handle may be what keeps it offline.
      const bool unopened = now.slots[id].is_offline_gpu() && wanted.kind == BankKind::kGpu;
      const std::optional<Setting> change = unopened ? std::nullopt : FixedChange(open, wanted);
      if (change && !now.slots[id].retired) change->Reject(kNeedsRestart);
      if (!change) match = id;
    } else if (open.kind == BankKind::kDisk && wanted.kind == BankKind::kDisk &&
               !FixedChange(open, wanted)) {
      wanted.settings.Get("name", "")
          .Reject(fmt::format("its directory is bank {}'s, and that {}", Quote(open.name),
                              kNeedsRestart));
    }
  }
  return match;
}

}  // namespace

Catalog Revise(const Catalog& now, const Config& config) {
  RequireSameListeners(now.config, config);
  Catalog next = now;
  next.config.admin_group = config.admin_group;
  for (BankId id = 0; id < next.slots.size(); ++id) {
    next.slots[id].capacity = 0;
    next.slots[id].retired = true;
    next.config.banks[id].overflow.reset();
  }

  std::vector<BankId> numbers;  // in the order of the configuration
  for (const BankConfig& wanted : config.banks) {
    const BankId id = numbers.emplace_back(Match(now, wanted).value_or(next.slots.size()));
    const bool is_new = id == next.slots.size();
    // Of a bank that is open already, this one only checks the settings.
    const Catalog::Slot opened =
        Catalog::Slot::Open(wanted, is_new ? config.retry_gpus : next.slots[id].is_offline_gpu());
    if (is_new) {
      next.slots.push_back(opened);
      next.config.banks.push_back(wanted);
    }
    if (opened.bank->facts().agent != next.bank(id).facts().agent) {
      wanted.settings.Get("token_file", "")
          .Reject(fmt::format("the token in it {}", kNeedsRestart));
    }
    next.slots[id].capacity = opened.capacity;
    next.slots[id].retired = false;
    // Clients know a bank by the name that it had, letter case included.
    next.config.banks[id].name = std::exchange(next.config.banks[id], wanted).name;
    next.LimitsAt(id, opened.capacity);  // throws for a quota that is too small
  }
  for (const BankId id : numbers) {
    std::optional<uint32_t>& overflow = next.config.banks[id].overflow;
    if (overflow) overflow = numbers[*overflow];
  }
  if (next.slots.size() > kMaxBanks) {
    Fail(Code::kInvalidArgument,
         "with those that are retired there would be more than {} banks. Restart mtierd instead",
         kMaxBanks);
  }
  return next;
}

}  // namespace mtier::daemon
