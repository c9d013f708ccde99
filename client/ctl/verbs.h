// mtierctl's verbs. Each throws on failure, and main.cc has their table.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "mtier/mtier.hpp"

namespace mtier::ctl {

inline constexpr int kFailed = 1;
inline constexpr int kWrongUsage = 2;
inline constexpr int kNoDaemon = 3;

/// The command line, parsed. Text that was not given is empty.
struct Arguments {
  BankRef Bank() const { return bank.empty() ? BankRef() : BankRef(bank); }

  std::string socket, file, share, bank, size, shell;
  bool json = false;
  PublishOptions publish;                            // push
  double interval_seconds = 1;                       // top
  std::optional<uint64_t> frame_count;               // top; 0 is no end
  std::optional<uint64_t> tensor_bytes, batch_size;  // bench
  std::vector<std::string> bank_specs, command;      // run
  std::string memory = "free";                       // fit; or bytes, or a percentage
};

/// An empty `socket` and a `timeout` of 0 mean the defaults. MTIER_TIMEOUT overrides `timeout`.
Client Connect(const std::string& socket, uint32_t flags, std::chrono::milliseconds timeout = {});

void ShowStatus(Client& client, const Arguments& args);
void ShowBanks(Client& client, const Arguments& args);
void ShowClients(Client& client, const Arguments& args);
void ShowShares(Client& client, const Arguments& args);
void Push(Client& client, const Arguments& args);
void Pull(Client& client, const Arguments& args);
void RemoveShare(Client& client, const Arguments& args);
void TrimCaches(Client& client, const Arguments& args);
void ResizeBank(Client& client, const Arguments& args);
void Reload(Client& client, const Arguments& args);
void Bench(Client& client, const Arguments& args);

/// These connect for themselves, if at all, and return the exit status.
int Top(const Arguments& args);
int Doctor(const Arguments& args);
int RunWithDaemon(const Arguments& args);
int RunFitted(const Arguments& args);
int PrintCompletionScript(const Arguments& args);

}  // namespace mtier::ctl
