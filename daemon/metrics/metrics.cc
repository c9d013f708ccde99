#include "daemon/metrics/metrics.h"

#include <netinet/in.h>
#include <prometheus/exposer.h>
#include <prometheus/histogram.h>
#include <prometheus/metric_family.h>
#include <prometheus/registry.h>

#include <cerrno>
#include <future>
#include <map>

#include "common/failure.h"
#include "common/text.h"
#include "common/wire/tcp.h"
#include "daemon/service/service.h"

namespace mtier::daemon {
namespace {

using prometheus::MetricType;
using Labels = std::vector<prometheus::ClientMetric::Label>;

constexpr uint16_t kDefaultPort = 18518;

// The families of one scrape.
class Page {
 public:
  /// It is a counter if its name says so.
  void Add(std::string_view name, const char* help, Labels labels, uint64_t value) {
    const bool counter = name.ends_with("_total");
    prometheus::MetricFamily& family = families_[name];
    if (family.name.empty()) {
      family = {fmt::format("mtier_{}", name), help,
                counter ? MetricType::Counter : MetricType::Gauge};
    }
    prometheus::ClientMetric& metric = family.metric.emplace_back();
    metric.label = std::move(labels);
    (counter ? metric.counter.value : metric.gauge.value) = static_cast<double>(value);
  }

  std::vector<prometheus::MetricFamily> Take() {
    std::vector<prometheus::MetricFamily> all;
    all.reserve(families_.size());
    for (auto& [name, family] : families_) all.push_back(std::move(family));
    return all;
  }

 private:
  std::map<std::string_view, prometheus::MetricFamily> families_;
};

Labels With(Labels labels, std::string name, std::string value) {
  labels.push_back({std::move(name), std::move(value)});
  return labels;
}

void AddBank(Page& page, const Labels& own, const v1::Bank& bank,
             const Administration::BankFigures& figures) {
  page.Add("bank_ready", "Whether the bank grants leases.", own, bank.state() == "ready" ? 1 : 0);
  page.Add("bank_capacity_bytes", "The bank's size.", own, bank.capacity_bytes());
  page.Add("bank_leased_bytes", "In leases and shares.", own, bank.leased_bytes());
  page.Add("bank_shared_bytes", "In shares.", own, bank.shared_bytes());
  page.Add("bank_available_bytes", "Still to be had.", own, bank.available_bytes());
  page.Add("bank_peak_bytes", "The most that was leased.", own, bank.peak_bytes());
  page.Add("leases", "Leases held now.", own, figures.leases);
  page.Add("grants_total", "Leases granted.", own, figures.grants);
  page.Add("refusals_total", "Requests that neither it nor its overflow had room for.", own,
           figures.refusals);
  page.Add("overflows_total", "Requests that a bank behind it served.", own, figures.overflows);
  page.Add("reclaims_total", "Times that clients were asked for their caches.", own,
           figures.reclaims);
  for (const auto& [direction, bytes] :
       {std::pair("write", bank.written_bytes()), std::pair("read", bank.read_bytes())}) {
    page.Add("moved_bytes_total", "Copied by clients, as they report it.",
             With(own, "direction", direction), bytes);
  }
  for (const auto& [uid, bytes] : figures.user_bytes) {
    page.Add("user_leased_bytes", "In one user's leases and shares.",
             With(own, "uid", std::to_string(uid)), bytes);
  }
}

class Figures final : public prometheus::Collectable {
 public:
  explicit Figures(Service& service) : service_(service) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    // First, since it has clients report what they have moved.
    const v1::ListClientsResponse clients = service_.admin.ListClients(nullptr);
    Page page;
    page.Add("build_info", "The daemon's version.", {{"version", MTIER_VERSION}}, 1);
    page.Add("clients", "Connected processes.", {}, clients.clients_size());
    page.Add("shares", "Named shares in this node's own banks.", {}, service_.shares.CountLocal());
    for (const BankId id : service_.catalog()->ids()) {
      AddBank(page, LabelsOf(id), service_.admin.Describe(id), service_.admin.FiguresOf(id));
    }
    std::map<std::tuple<BankId, uint32_t, std::string>, uint64_t> jobs;
    for (const v1::Client& client : clients.clients()) {
      for (const v1::Holding& holding : client.holdings()) {
        if (client.job().empty()) continue;
        jobs[{holding.bank_id(), client.uid(), Printable(client.job())}] += holding.leased_bytes();
      }
    }
    for (const auto& [key, bytes] : jobs) {
      const auto& [bank, uid, job] = key;
      // Prometheus keeps "job" for itself.
      page.Add("job_leased_bytes", "In the leases of the clients with one MTIER_JOB.",
               With(With(LabelsOf(bank), "uid", std::to_string(uid)), "mtier_job", job), bytes);
    }
    return page.Take();
  }

 private:
  // A retired bank's name may have gone to another, and two series must never be alike.
  Labels LabelsOf(BankId id) const {
    const auto catalog = service_.catalog();
    const std::string& name = catalog->name(id);
    return {{"bank", catalog->Find(name) == id ? name : std::to_string(id)}};
  }

  Service& service_;
};

Setting ReadListen(const Table& settings) {
  return settings.Require("listen",
                          fmt::format("Give HOST[:PORT], such as 127.0.0.1:{}", kDefaultPort));
}

wire::Address ReadAddress(const Setting& listen) {
  const auto resolve = [](auto& text) {
    return wire::Resolve(wire::HostPort::Parse(text, kDefaultPort));
  };
  for (const wire::Address& address : listen.Parse(resolve)) {
    // Distributions build the library's web server without IPv6.
    if (address.storage.ss_family == AF_INET) return address;
  }
  listen.Reject("metrics are served over IPv4 only. Give an address such as 127.0.0.1");
}

// The library says only that it failed.
void RequireFree(const Setting& listen, const wire::Address& address, const std::string& text) {
  const Fd probe = wire::NewSocket(address);
  const int on = 1;
  setsockopt(probe.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (bind(probe.get(), address.get(), address.length) == 0) return;
  listen.Reject(
      fmt::format("cannot listen on {}: {}. Give another address or port", text, ErrnoText(errno)));
}

}  // namespace

struct Metrics::Parts {
  Parts(const wire::Address& address, Service& service)
      : where(wire::HostPort::Parse(address.Text(), kDefaultPort)),
        figures(std::make_shared<Figures>(service)),
        exposer(
            {"listening_ports", address.Text(), "num_threads", "4", "request_timeout_ms", "5000"}) {
    where.port = exposer.GetListeningPorts().at(0);
    exposer.RegisterCollectable(figures);
    exposer.RegisterCollectable(registry);
  }

  wire::HostPort where;
  std::shared_ptr<Figures> figures;
  std::shared_ptr<prometheus::Registry> registry = std::make_shared<prometheus::Registry>();
  prometheus::Family<prometheus::Histogram>& calls = prometheus::BuildHistogram()
                                                         .Name("mtier_rpc_duration_seconds")
                                                         .Help("How long calls took to answer.")
                                                         .Register(*registry);
  prometheus::Exposer exposer;
};

std::string Metrics::CheckAddress(const Table& settings) {
  const Setting listen = ReadListen(settings);
  const wire::Address address = ReadAddress(listen);
  // The running daemon may have the port.
  wire::Address any_port = address;
  reinterpret_cast<sockaddr_in&>(any_port.storage).sin_port = 0;
  RequireFree(listen, any_port, address.Text());
  return address.Text();
}

Metrics::Metrics(const Table& settings, Service& service) {
  const Setting listen = ReadListen(settings);
  const wire::Address address = ReadAddress(listen);
  RequireFree(listen, address, address.Text());
  parts_ = std::make_unique<Parts>(address, service);
}

// The server sees that it is to stop only every 2 s, or when called. Clients would wait that long.
Metrics::~Metrics() {
  try {
    const wire::Address address = wire::Resolve(parts_->where).front();
    const auto stopped = std::async(std::launch::async, [this] { parts_.reset(); });
    while (stopped.wait_for(std::chrono::milliseconds(5)) != std::future_status::ready) {
      std::ignore = connect(wire::NewSocket(address).get(), address.get(), address.length);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it stops all the same
  }
}

std::string Metrics::address() const { return parts_->where.Text(); }

void Metrics::RecordCall(std::string_view method, Clock::duration taken) {
  // A call takes about 100 us, and a lease of many gigabytes seconds.
  static const prometheus::Histogram::BucketBoundaries kBuckets = {
      0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30};
  parts_->calls.Add({{"method", std::string(method)}}, kBuckets)
      .Observe(std::chrono::duration<double>(taken).count());
}

}  // namespace mtier::daemon
