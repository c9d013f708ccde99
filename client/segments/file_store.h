#pragma once

#include <memory>

#include "client/base/fork.h"
#include "client/segments/store.h"

namespace mtier::client {

/// A segment of the disk bank with this number.
std::unique_ptr<Store> NewFileStore(PrivateFd file, uint32_t bank_id);

}  // namespace mtier::client
