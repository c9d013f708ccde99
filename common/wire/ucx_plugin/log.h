// UCX logs to standard output, which belongs to the program.
#pragma once

#include <ucs/type/status.h>

#include <string>

namespace mtier::wire::ucx {

/// From now on UCX logs to standard error, unless UCX_LOG_LEVEL or UCX_LOG_FILE is set.
void RedirectLog();

/// While this lives, what UCX logs on this thread is not printed, and is kept for Explain.
class LogCapture {
 public:
  LogCapture();
  LogCapture(const LogCapture&) = delete;
  LogCapture& operator=(const LogCapture&) = delete;
  ~LogCapture();
};

/// With the first error that was logged under this thread's LogCapture, which often says more.
std::string Explain(ucs_status_t status);

}  // namespace mtier::wire::ucx
