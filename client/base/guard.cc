#include "client/base/guard.h"

#include <algorithm>
#include <array>

#include "common/text.h"

namespace mtier::client {
namespace {

constexpr size_t kMaxMessageBytes = 8192;
constexpr size_t kMaxOptionsBytes = 4096;

// Not a std::string, whose destructor would have run by the time atexit handlers call.
thread_local std::array<char, kMaxMessageBytes> last_error;

}  // namespace

const char* LastError() { return last_error.data(); }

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

void RefuseUnknownOption() {
  Fail(Code::kUnsupported, "an option is set that libmtier {} does not know. Upgrade it",
       MTIER_VERSION);
}

void CheckStructSize(uint32_t given, size_t first) {
  if (given >= first && given <= kMaxOptionsBytes) return;
  Fail(Code::kInvalidArgument, "a struct's size field is {}. Start it from its _INIT macro", given);
}

}  // namespace mtier::client
