// The daemon's figures as text and as JSON, the same in every verb.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "client/ctl/table.h"
#include "mtier/mtier.hpp"

namespace mtier::ctl {

using Json = nlohmann::ordered_json;

inline bool IsReady(const BankInfo& bank) { return bank.state == "ready"; }
inline bool IsRetired(const BankInfo& bank) { return bank.state == "retired"; }

Table::Cell StateCell(const BankInfo& bank);
/// "[###.......]  30%", with `cells` between the brackets.
Table::Cell UsageBar(const BankInfo& bank, size_t cells);

std::string BankName(const std::vector<BankInfo>& banks, uint32_t id);
std::string UserName(uint32_t uid);
/// "1 client", "2 clients".
std::string Count(size_t count, std::string_view noun);
/// "pid 4121, up 3 min, 2 clients".
std::string Summary(const DaemonInfo& daemon);

/// The sum over all banks.
mtier_holding TotalHolding(const ClientInfo& client);

/// What one client holds in one bank. A client that holds nothing has one row too.
struct ClientRow {
  uint64_t client_id;
  uint32_t bank_id;
  /// PID, USER, JOB, BANK, LEASED, ACTIVE and COMMAND.
  std::vector<Table::Cell> cells;
};
std::vector<ClientRow> ClientRows(const std::vector<ClientInfo>& clients,
                                  const std::vector<BankInfo>& banks);

Json ToJson(const std::vector<BankInfo>& banks);
Json ToJson(const std::vector<ClientInfo>& clients, const std::vector<BankInfo>& banks);

/// As ASCII, so that no control or direction mark reaches a terminal. An indent of -1 is one line.
void PrintJson(const Json& json, int indent = 2);

}  // namespace mtier::ctl
