#include "client/abi/client.h"

namespace mtier::client {
namespace {

constexpr size_t kMaxStreams = 1024;

}  // namespace

Session& SessionOf(mtier_client* client) {
  Session* session = Required(client, "the client")->session.load(std::memory_order_acquire);
  if (!session->Inherited()) return *session;
  auto fresh = std::make_unique<Session>(client->settings);
  return client->session.compare_exchange_strong(session, fresh.get()) ? *fresh.release()
                                                                       : *session;
}

std::string_view BankText(const char* bank) {
  if (bank == nullptr) return "";
  if (*bank == '\0')
    Fail(Code::kInvalidArgument, "the bank's name is empty. Give a name or number");
  return bank;
}

int CheckedDevice(int32_t device) {
  if (device < kHost) {
    Fail(Code::kInvalidArgument, "{} is not a device. Give a CUDA ordinal, or MTIER_HOST", device);
  }
  return device;
}

std::span<const mtier_stream> CheckedStreams(const mtier_stream* streams, size_t count) {
  return CheckedArray(streams, count, kMaxStreams, "streams");
}

}  // namespace mtier::client

const char* mtier_last_error() { return mtier::client::LastError(); }
