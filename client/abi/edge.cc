#include "client/abi/edge.h"

#include <algorithm>
#include <array>

#include "common/text.h"

namespace mtier::client {
namespace {

constexpr size_t kMaxMessageBytes = 8192;
constexpr size_t kMaxOptionsBytes = 4096;
constexpr size_t kMaxStreams = 1024;

// Not a std::string, whose destructor would have run by the time atexit handlers call.
thread_local std::array<char, kMaxMessageBytes> last_error;

}  // namespace

mtier_status Report(mtier_status status, std::string_view message) noexcept {
  const std::string_view kept = Prefix(message, last_error.size() - 1);
  *std::copy(kept.begin(), kept.end(), last_error.begin()) = '\0';
  return status;
}

mtier_status ReportException() noexcept {
  try {
    throw;
  } catch (const Failure& failure) {
    return Report(static_cast<mtier_status>(failure.code()), failure.what());
  } catch (const std::bad_alloc&) {
    return Report(MTIER_OUT_OF_MEMORY, "this process is out of its own memory");
  } catch (const std::exception& error) {
    return Report(MTIER_INTERNAL, error.what());
  }
}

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

void RefuseUnknownOption() {
  Fail(Code::kUnsupported, "an option is set that libmtier {} does not know. Upgrade it",
       MTIER_VERSION);
}

void CheckOptionsSize(const void* options, uint32_t given, size_t known) {
  if (given < known || given > kMaxOptionsBytes) {
    Fail(Code::kInvalidArgument, "a struct's size field is {}. Start it from its _INIT macro",
         given);
  }
  const auto* bytes = static_cast<const char*>(options);
  if (bytes != nullptr &&
      std::any_of(bytes + known, bytes + given, [](char c) { return c != 0; })) {
    RefuseUnknownOption();
  }
}

}  // namespace mtier::client

const char* mtier_last_error() { return mtier::client::last_error.data(); }
