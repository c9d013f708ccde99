// The commands that only read. Each prints a table, or a JSON array of objects.
#pragma once

#include "mtier/mtier.hpp"

namespace mtier::ctl {

void ShowStatus(const Client& client, bool json);
void ShowBanks(const Client& client, bool json);
void ShowClients(const Client& client, bool json);
void ShowShares(const Client& client, bool json);

}  // namespace mtier::ctl
