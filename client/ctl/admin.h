// The commands that change the daemon and move no data. Each says what it did.
#pragma once

#include <string>

#include "mtier/mtier.hpp"

namespace mtier::ctl {

void RemoveShare(const Client& client, const std::string& name);
void TrimCaches(const Client& client, const BankRef& bank);
void ResizeBank(const Client& client, const BankRef& bank, const std::string& size);
void Reload(const Client& client);

}  // namespace mtier::ctl
