// The daemon's figures in words and in JSON, the same in every command.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "client/ctl/table.h"
#include "mtier/mtier.hpp"

namespace mtier::ctl {

inline bool IsReady(const BankInfo& bank) { return bank.state == "ready"; }
inline bool IsRetired(const BankInfo& bank) { return bank.state == "retired"; }

Table::Cell State(const BankInfo& bank);
/// "[###.......]  30%", with `cells` between the brackets.
Table::Cell Bar(const BankInfo& bank, size_t cells);

std::string BankName(const std::vector<BankInfo>& banks, uint32_t id);
std::string UserName(uint32_t uid);
std::string ShortCommand(std::string_view command);
/// "1 client", "2 clients".
std::string Count(size_t count, std::string_view noun);
/// "pid 4121, up 3 min, 2 clients".
std::string Vitals(const DaemonInfo& daemon);

uint64_t Total(const ClientInfo& client, uint64_t mtier_holding::*field);

nlohmann::ordered_json ToJson(const std::vector<BankInfo>& banks);
nlohmann::ordered_json ToJson(const std::vector<ClientInfo>& clients,
                              const std::vector<BankInfo>& banks);

}  // namespace mtier::ctl
