#include "client/ctl/admin.h"

#include <fmt/core.h>

#include "common/sizes.h"
#include "common/text.h"

namespace mtier::ctl {

void RemoveShare(const Client& client, const std::string& name) {
  const std::optional<ShareInfo> share = client.FindShare(name);
  client.Unpublish(name);
  fmt::print("Removed {}.\n", Quote(name));
  if (share && share->readers > 0) {
    fmt::print("Its {} stay leased until its readers have gone.\n", FormatSize(share->size_bytes));
  }
}

void TrimCaches(const Client& client, const BankRef& bank) {
  fmt::print("Freed {} of cached segments.\n", FormatSize(client.TrimClients(bank)));
}

void ResizeBank(const Client& client, const BankRef& bank, const std::string& size) {
  const uint64_t before = client.Bank(bank).capacity_bytes;
  client.ResizeBank(bank, size);
  const BankInfo now = client.Bank(bank);
  fmt::print("Resized bank {} from {} to {}.\n", Quote(now.name), FormatSize(before),
             FormatSize(now.capacity_bytes));
  if (now.leased_bytes > now.capacity_bytes) {
    fmt::print("{} are leased, and stay so. It grants nothing until enough is freed.\n",
               FormatSize(now.leased_bytes));
  }
}

void Reload(const Client& client) {
  client.ReloadDaemon();
  fmt::print("Reloaded the configuration.\n");
}

}  // namespace mtier::ctl
