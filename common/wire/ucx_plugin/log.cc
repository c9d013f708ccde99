#include "common/wire/ucx_plugin/log.h"

#include <fmt/core.h>
#include <ucs/debug/log_def.h>

#include <array>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>

namespace mtier::wire::ucx {
namespace {

using Line = std::array<char, 512>;

thread_local bool capturing = false;
thread_local Line first_error;

ucs_log_func_rc_t Log(const char*, unsigned, const char*, ucs_log_level_t level,
                      const ucs_log_component_config_t*, const char* format, va_list arguments) {
  Line line;
  std::vsnprintf(line.data(), line.size(), format, arguments);
  if (!capturing || level == UCS_LOG_LEVEL_FATAL) {
    std::fprintf(stderr, "UCX: %s\n", line.data());
  } else if (level == UCS_LOG_LEVEL_ERROR && first_error[0] == '\0') {
    first_error = line;
  }
  return UCS_LOG_FUNC_RC_STOP;
}

}  // namespace

void RedirectLog() {
  if (std::getenv("UCX_LOG_LEVEL") == nullptr && std::getenv("UCX_LOG_FILE") == nullptr) {
    ucs_log_push_handler(Log);
  }
}

LogCapture::LogCapture() {
  capturing = true;
  first_error[0] = '\0';
}

LogCapture::~LogCapture() { capturing = false; }

std::string Explain(ucs_status_t status) {
  if (first_error[0] == '\0') return ucs_status_string(status);
  return fmt::format("{} ({})", ucs_status_string(status), first_error.data());
}

}  // namespace mtier::wire::ucx
