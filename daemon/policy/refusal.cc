#include "daemon/policy/refusal.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "common/sizes.h"
#include "common/text.h"

namespace mtier::daemon {
namespace {

// A gRPC client drops a status of more than 8 KiB, so a long chain is not listed in full.
constexpr size_t kMaxBanksListed = 4;
// Shares are worth a mention from this part of a bank.
constexpr uint64_t kNotablePart = 4;

// The command is there to be pasted, so a name that a shell would read gives way to the number.
std::string Argument(const Refusal::Shortage& shortage) {
  const std::string& name = shortage.name;
  const bool plain = std::all_of(name.begin(), name.end(), [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '.' || letter == '-';
  });
  return plain && !name.starts_with('-') ? name : std::to_string(shortage.id);
}

// A round size with room for the lease, half as large again if the machine has that much; or "".
std::string SuggestSize(const Refusal::Shortage& shortage) {
  const Ledger::Account& account = shortage.account;
  const uint64_t needed = account.leased + RoundUp(shortage.least, account.granularity);
  const uint64_t wanted = std::max(needed, account.capacity + account.capacity / 2);
  const uint64_t unit = wanted >= 2 * kGiB ? kGiB : std::max(kMiB, account.granularity);
  const uint64_t size = std::min(RoundUp(wanted, unit), RoundDown(shortage.most_capacity, unit));
  if (size < needed) return "";
  return size % kGiB == 0 ? fmt::format("{}GiB", size / kGiB) : fmt::format("{}MiB", size / kMiB);
}

}  // namespace

void Refusal::Add(const Shortage& shortage) {
  // A larger bank would not help while a quota is in the way.
  const Ledger::Room room = shortage.account.RoomFor(shortage.usage);
  const bool quota = shortage.least > std::min(room.client, room.user);
  Add(shortage.name, quota ? OverQuota(shortage, room.user < room.client) : Full(shortage));
}

void Refusal::Add(const std::string& bank, const std::string& reason) {
  last_bank_ = bank;
  if (++banks_ > kMaxBanksListed) return;
  reasons_ += fmt::format("{}bank {} cannot lease {}: {}.\n", banks_ == 1 ? "" : "Overflow ",
                          Quote(bank), FormatSize(least_), reason);
}

void Refusal::AddOffline(const std::string& bank, const std::string& reason, bool at_agent) {
  ++offline_;
  agent_offline_ |= at_agent;
  Add(bank, fmt::format("it is offline ({})", reason));
}

std::string Refusal::Full(const Shortage& shortage) {
  const Ledger::Account& account = shortage.account;
  if (const std::string size = SuggestSize(shortage); remedy_.empty() && !size.empty()) {
    remedy_ = fmt::format("run: mtierctl resize {} {}", Argument(shortage), size);
  }
  if (shortage.least > account.capacity) return "its whole size is " + FormatSize(account.capacity);
  std::string text =
      fmt::format("{} of {} are leased", FormatSize(account.leased), FormatSize(account.capacity));
  if (!shortage.largest.empty()) text += fmt::format(" (largest: {})", shortage.largest);
  if (account.shared >= account.capacity / kNotablePart) {
    shares_in_the_way_ = true;
    text += fmt::format("; shares hold {}", FormatSize(account.shared));
  }
  if (account.lingering > 0) {
    text += fmt::format("; {} are still mapped by forked children of earlier clients",
                        FormatSize(account.lingering));
  }
  return text;
}

std::string Refusal::OverQuota(const Shortage& shortage, bool of_user) {
  const char* key = of_user ? "user_quota" : "client_quota";
  if (remedy_.empty()) {
    remedy_ =
        fmt::format("raise {} of bank {} in mtierd's configuration", key, Quote(shortage.name));
  }
  std::string text = fmt::format(
      "{} has {} in use of its {} of {}", of_user ? shortage.user : shortage.client,
      FormatSize(of_user ? shortage.usage.user : shortage.usage.client), key,
      FormatSize(of_user ? shortage.account.user_quota : shortage.account.client_quota));
  if (of_user && shortage.usage.user_shared > 0) {
    shares_in_the_way_ = true;
    text += fmt::format("; its shares hold {}", FormatSize(shortage.usage.user_shared));
  }
  return text;
}

std::string Refusal::Text() const {
  std::string text = reasons_;
  if (banks_ > kMaxBanksListed) text += fmt::format("Nor can {} more.\n", banks_ - kMaxBanksListed);
  if (agent_offline_) {
    return text + (offline_ < banks_ ? "Free tensors, or check" : "Check") +
           " that the agent is running and in reach, and that the bank's settings match it";
  }
  if (offline_ > 0) {
    return text + (offline_ < banks_ ? "Free tensors, or try" : "Try") +
           " again once mtierctl banks shows the gpu bank as ready: mtierd keeps retrying it";
  }
  text += "Free tensors, ";
  if (shares_in_the_way_) text += "remove shares (see mtierctl shares), ";
  const std::string overflow =
      banks_ == 1 ? "set overflow on the bank" : "set overflow on bank " + Quote(last_bank_);
  return text + (remedy_.empty() ? "or " + overflow : overflow + ", or " + remedy_);
}

}  // namespace mtier::daemon
