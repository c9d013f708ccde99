// What libmtier's entry points share.
#pragma once

#include <atomic>

#include "client/base/guard.h"
#include "client/session.h"

struct mtier_client {
  mtier::client::Settings settings;
  std::atomic<mtier::client::Session*> session = nullptr;
};

namespace mtier::client {

/// The client's session for this process.
Session& SessionOf(mtier_client* client);

/// "" for the daemon's choice.
std::string_view BankText(const char* bank);

/// Before the client goes.
void DetachAllocators(mtier_client* client);

int CheckedDevice(int32_t device);

std::span<const mtier_stream> CheckedStreams(const mtier_stream* streams, size_t count);

}  // namespace mtier::client
