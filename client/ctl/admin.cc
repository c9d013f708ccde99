// The verbs that change the daemon and move no data. Each says what it did.
#include <fmt/core.h>

#include "client/ctl/verbs.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::ctl {

void RemoveShare(Client& client, const Arguments& args) {
  const std::optional<ShareInfo> share = client.FindShare(args.share);
  client.Unpublish(args.share);
  fmt::print("Removed {}.\n", Quote(args.share));
  if (share && share->readers > 0) {
    fmt::print("Its {} stay leased until its readers have gone.\n", FormatSize(share->size_bytes));
  }
}

void TrimCaches(Client& client, const Arguments& args) {
  fmt::print("Freed {} of cached segments.\n", FormatSize(client.TrimClients(args.Bank())));
}

void ResizeBank(Client& client, const Arguments& args) {
  const uint64_t before = client.Bank(args.Bank()).capacity_bytes;
  client.ResizeBank(args.Bank(), args.size);
  const BankInfo now = client.Bank(args.Bank());
  fmt::print("Resized bank {} from {} to {}.\n", Quote(now.name), FormatSize(before),
             FormatSize(now.capacity_bytes));
  if (now.leased_bytes > now.capacity_bytes) {
    fmt::print("{} are leased, and stay so. It grants nothing until enough is freed.\n",
               FormatSize(now.leased_bytes));
  }
}

void Reload(Client& client, const Arguments&) {
  client.ReloadDaemon();
  fmt::print("Reloaded the configuration.\n");
}

}  // namespace mtier::ctl
