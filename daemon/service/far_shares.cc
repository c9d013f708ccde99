#include "daemon/service/far_shares.h"

#include <algorithm>

#include "common/text.h"

namespace mtier::daemon {
namespace {

constexpr size_t kMaxSharesRemembered = 32768;

// Where `far_bank` comes in what a dpu bank reaches.
std::optional<size_t> Place(const Sighting& seen, uint32_t far_bank) {
  const auto found = std::ranges::find(seen.chain, far_bank, &v1::Bank::id);
  return found == seen.chain.end() ? std::nullopt
                                   : std::optional<size_t>(found - seen.chain.begin());
}

}  // namespace

void FarShares::Refresh(const std::vector<BankId>& banks) const {
  std::map<AgentWatch*, uint64_t> visits;
  for (const BankId bank : banks) {
    AgentWatch& watch = catalog_.dpu(bank)->link().watch();
    if (!visits.contains(&watch)) visits[&watch] = watch.Prompt();
  }
  const Deadline deadline = Clock::now() + AgentWatch::kVisitWait;
  for (const auto& [watch, visit] : visits) watch->Await(visit, deadline);
}

FarShares::Search FarShares::Find(const ShareKey& key, const Credentials& who,
                                  const Wait& wait) const {
  v1::AgentRequest request;
  request.mutable_holder()->set_uid(key.user);
  request.mutable_list_shares()->set_name(key.name);
  Search search = Ask(request, who, wait);
  if (search.found.empty() && !search.offline) Forget(key);
  std::ranges::stable_sort(search.found, std::greater(),
                           [](const Found& found) { return found.share.version(); });
  return search;
}

FarShares::Search FarShares::List(const Credentials& who, const Wait& wait) const {
  v1::AgentRequest request;
  request.mutable_holder()->set_uid(catalog_.access().Administers(who) ? 0 : who.uid);
  request.mutable_list_shares();
  return Ask(request, who, wait);
}

FarShares::Search FarShares::Ask(const v1::AgentRequest& request, const Credentials& who,
                                 const Wait& wait) const {
  Search search;
  const auto note = [&](BankId bank, const Offline& offline) {
    if (search.offline && search.offline->code() == Code::kNotYet) return;
    search.offline.emplace(offline.code(), fmt::format("bank {} is offline ({})",
                                                       Quote(catalog_.name(bank)), offline.what()));
  };
  Refresh();
  // One agent may go by several addresses, but has one boot id.
  std::vector<Views> agents;
  for (const BankId bank : catalog_.dpu_banks()) {
    Sighting seen = catalog_.dpu(bank)->Look();
    if (!seen.ready()) {
      note(bank, catalog_.dpu(bank)->WhyOffline(seen));
      continue;
    }
    const auto same = std::ranges::find_if(agents, [&](const Views& views) {
      return views[0].second.welcome.boot_id() == seen.welcome.boot_id();
    });
    (same == agents.end() ? agents.emplace_back() : *same).emplace_back(bank, std::move(seen));
  }
  for (const Views& views : agents) {
    const auto& [first, seen] = views[0];
    try {
      v1::AgentReply reply = catalog_.dpu(first)->Call(seen, request, wait);
      v1::ListSharesResponse& list = *reply.mutable_list_shares();
      for (const bool damaged : {false, true}) {
        for (v1::Share& share : damaged ? *list.mutable_damaged() : *list.mutable_shares()) {
          const auto* view = Choose(views, share.bank_id(), who);
          if (view == nullptr) continue;
          Localise(share, view->first, view->second);
          // Only a share found by name is acted on, and a listing may be long.
          const bool named = request.list_shares().has_name();
          search.found.push_back({std::move(share), named ? view->second : Sighting(), damaged});
        }
      }
    } catch (const Offline& offline) {
      note(first, offline);
    } catch (const Failure& failure) {
      // An agent that is stopping, or too busy, must not stand in the way of other banks' shares.
      if (failure.code() != Code::kUnavailable || wait.cancelled()) throw;
      note(first, {Code::kNotYet, failure.what()});
    }
  }
  return search;
}

const FarShares::Views::value_type* FarShares::Choose(const Views& views, uint32_t far_bank,
                                                      const Credentials& who) const {
  const auto rank = [&](const Views::value_type& view) {
    const auto& [bank, seen] = view;
    const std::optional<size_t> place = Place(seen, far_bank);
    return std::tuple(!place, !catalog_.access().Admits(who, bank),
                      !catalog_.dpu(bank)->Mismatch(seen).empty(), place);
  };
  const auto& best = *std::ranges::min_element(views, {}, rank);
  return Place(best.second, far_bank) ? &best : nullptr;
}

bool FarShares::Localise(v1::Share& share, BankId bank, const Sighting& seen) const {
  if (!Place(seen, share.bank_id())) return false;
  share.set_bank_id(bank);
  share.set_bank(catalog_.name(bank));
  share.set_name(share.name().substr(share.name().rfind('/') + 1));
  const std::lock_guard lock(mutex_);
  if (last_seen_in_.size() == kMaxSharesRemembered) last_seen_in_.erase(last_seen_in_.begin());
  last_seen_in_[{share.uid(), share.name()}] = bank;
  return true;
}

std::optional<BankId> FarShares::OfflineBankOf(const ShareKey& key) const {
  const std::lock_guard lock(mutex_);
  const auto last = last_seen_in_.find(key);
  if (last == last_seen_in_.end() || catalog_.dpu(last->second)->Look().ready())
    return std::nullopt;
  return last->second;
}

void FarShares::Forget(const ShareKey& key) const {
  const std::lock_guard lock(mutex_);
  last_seen_in_.erase(key);
}

void FarShares::Remove(const Found& found, const Wait& wait) const {
  v1::AgentRequest request;
  request.mutable_holder()->set_uid(found.share.uid());
  request.mutable_unpublish()->set_name(found.share.name());
  try {
    catalog_.dpu(found.share.bank_id())->Call(found.seen, request, wait);
  } catch (const Failure& failure) {
    // It was there a moment ago, so this is a request sent twice, or a race with the same end.
    if (failure.code() != Code::kNotFound) throw;
  }
  Forget({found.share.uid(), found.share.name()});
}

}  // namespace mtier::daemon
