#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "common/clock.h"
#include "daemon/config/settings.h"

namespace mtier::daemon {

struct Service;

/// Serves Prometheus's text format at /metrics, on threads of its own. Thread-safe.
class Metrics {
 public:
  /// The address in a [metrics] table, if it is this machine's. Throws Failure with the file and
  /// line.
  static std::string CheckAddress(const Table& settings);

  Metrics(const Table& settings, Service& service);
  ~Metrics();

  /// As HOST:PORT, with the port that it was given if it asked for any.
  std::string address() const;

  /// `method` is one of the service's, so there are only a few.
  void RecordCall(std::string_view method, Clock::duration taken);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace mtier::daemon
