#include "daemon/service/remote_share_finder.h"

#include <algorithm>
#include <set>

#include "common/text.h"

namespace mtier::daemon {
namespace {

constexpr size_t kMaxSharesRemembered = 32768;

}  // namespace

RemoteShareFinder::Result RemoteShareFinder::Find(const Catalog& catalog, const CallContext& call,
                                                  const std::optional<ShareKey>& key) {
  if (call.client.via_agent) return {};
  const Credentials& who = call.client.credentials;
  const UserId user = key ? key->user : catalog.access().Administers(who) ? 0 : who.uid;
  Result result;
  std::set<BankId> unsearched;
  using Rank = std::tuple<bool, bool, size_t, BankId>;  // the least is the best
  std::map<std::pair<std::string, ShareKey>, std::pair<Rank, FoundShare>> best;
  catalog.Refresh(catalog.ids());
  for (const BankId bank : catalog.ids()) {
    const RemoteShareStore* store = catalog.bank(bank).remote_shares();
    if (store == nullptr) continue;
    const bool barred = !catalog.access().Admits(who, bank);
    try {
      for (FoundShare& found : store->List(call, user, key ? &key->name : nullptr)) {
        const Rank rank(barred, found.unusable, found.overflow_steps, bank);
        const std::pair id(found.agent_id, ShareKey{found.share.uid(), found.share.name()});
        const auto earlier = best.find(id);
        if (earlier == best.end() || rank < earlier->second.first) best[id] = {rank, found};
      }
    } catch (const Offline& offline) {
      unsearched.insert(bank);
      if (result.offline && result.offline->code() == Code::kNotYet) continue;
      result.offline.emplace(
          offline.code(),
          fmt::format("bank {} is offline ({})", Quote(catalog.name(bank)), offline.what()));
    }
  }
  for (auto& [id, ranked] : best) {
    Localise(ranked.second.share, catalog, std::get<3>(ranked.first));
    result.found.push_back(std::move(ranked.second));
  }
  std::ranges::stable_sort(result.found, std::greater(),
                           [](const FoundShare& found) { return found.share.version(); });
  if (!key) return result;
  if (result.found.empty() && !result.offline) Forget(*key);
  const MutexLock lock(mutex_);
  const auto last = last_seen_in_.find(*key);
  if (last != last_seen_in_.end() && unsearched.contains(last->second)) {
    result.last_seen_in = last->second;
  }
  return result;
}

void RemoteShareFinder::Localise(v1::Share& share, const Catalog& catalog, BankId bank) {
  share.set_bank_id(bank);
  share.set_bank(catalog.name(bank));
  const MutexLock lock(mutex_);
  if (last_seen_in_.size() == kMaxSharesRemembered) last_seen_in_.erase(last_seen_in_.begin());
  last_seen_in_[{share.uid(), share.name()}] = bank;
}

void RemoteShareFinder::Forget(const ShareKey& key) {
  const MutexLock lock(mutex_);
  last_seen_in_.erase(key);
}

}  // namespace mtier::daemon
