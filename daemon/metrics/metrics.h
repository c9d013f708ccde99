#pragma once

#include <prometheus/exposer.h>
#include <prometheus/family.h>
#include <prometheus/histogram.h>

#include <memory>
#include <optional>

#include "common/clock.h"
#include "common/wire/tcp.h"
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
  std::string address() const { return address_.Text(); }

  /// `method` is one of the service's, so there are only a few.
  void RecordCall(std::string_view method, Clock::duration taken);

 private:
  using Histograms = prometheus::Family<prometheus::Histogram>;

  wire::Address address_;
  const std::shared_ptr<prometheus::Collectable> collector_;
  const std::shared_ptr<Histograms> calls_ = std::make_shared<Histograms>(
      "mtier_rpc_duration_seconds", "How long calls took to answer.", prometheus::Labels());
  std::optional<prometheus::Exposer> exposer_;
};

}  // namespace mtier::daemon
