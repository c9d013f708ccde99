#include "daemon/metrics/metrics.h"

#include <netinet/in.h>
#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/registry.h>

#include <cerrno>
#include <future>

#include "common/text.h"
#include "daemon/service/service.h"

namespace mtier::daemon {
namespace {

using prometheus::Labels;

constexpr uint16_t kDefaultPort = 18518;

// Adds `value` to a series, which is a counter if its name says so.
void AddTo(prometheus::Registry& page, const std::string& name, const char* help,
           const Labels& labels, uint64_t value) {
  const auto add = [&](auto builder) {
    builder.Name("mtier_" + name)
        .Help(help)
        .Register(page)
        .Add(labels)
        .Increment(static_cast<double>(value));
  };
  name.ends_with("_total") ? add(prometheus::BuildCounter()) : add(prometheus::BuildGauge());
}

void AddBank(prometheus::Registry& page, const std::string& label, const v1::Bank& bank,
             const Administration::BankFigures& figures) {
  const Labels own = {{"bank", label}};
  AddTo(page, "bank_ready", "Whether the bank grants leases.", own,
        bank.state() == "ready" ? 1 : 0);
  AddTo(page, "bank_capacity_bytes", "The bank's size.", own, bank.capacity_bytes());
  AddTo(page, "bank_leased_bytes", "In leases and shares.", own, bank.leased_bytes());
  AddTo(page, "bank_shared_bytes", "In shares.", own, bank.shared_bytes());
  AddTo(page, "bank_available_bytes", "Still to be had.", own, bank.available_bytes());
  AddTo(page, "bank_peak_bytes", "The most that was leased.", own, bank.peak_bytes());
  AddTo(page, "leases", "Leases held now.", own, figures.leases);
  AddTo(page, "grants_total", "Leases granted.", own, figures.grants);
  AddTo(page, "refusals_total", "Requests that neither it nor its overflow had room for.", own,
        figures.refusals);
  AddTo(page, "overflows_total", "Requests that a bank behind it served.", own, figures.overflows);
  AddTo(page, "reclaims_total", "Times that clients were asked for their caches.", own,
        figures.reclaims);
  for (const auto& [direction, bytes] :
       {std::pair("write", bank.written_bytes()), std::pair("read", bank.read_bytes())}) {
    AddTo(page, "moved_bytes_total", "Copied by clients, as they report it.",
          {{"bank", label}, {"direction", direction}}, bytes);
  }
  for (const auto& [uid, bytes] : figures.user_bytes) {
    AddTo(page, "user_leased_bytes", "In one user's leases and shares.",
          {{"bank", label}, {"uid", std::to_string(uid)}}, bytes);
  }
}

class ServiceCollector final : public prometheus::Collectable {
 public:
  explicit ServiceCollector(Service& service) : service_(service) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    // First, since it has clients report what they have moved.
    const v1::ListClientsResponse clients = service_.admin.ListClients(nullptr);
    prometheus::Registry page;
    AddTo(page, "build_info", "The daemon's version.", {{"version", MTIER_VERSION}}, 1);
    AddTo(page, "clients", "Connected processes.", {}, clients.clients_size());
    AddTo(page, "shares", "Named shares in this node's own banks.", {},
          service_.shares.CountLocal());
    for (const BankId id : service_.catalog()->ids()) {
      AddBank(page, LabelOf(id), service_.admin.Describe(id), service_.admin.FiguresOf(id));
    }
    for (const v1::Client& client : clients.clients()) {
      if (client.job().empty()) continue;
      for (const v1::Holding& holding : client.holdings()) {
        // Prometheus keeps "job" for itself.
        AddTo(page, "job_leased_bytes", "In the leases of the clients with one MTIER_JOB.",
              {{"bank", LabelOf(holding.bank_id())},
               {"uid", std::to_string(client.uid())},
               {"mtier_job", Printable(client.job())}},
              holding.leased_bytes());
      }
    }
    return page.Collect();
  }

 private:
  // A retired bank's name may have gone to another, and two series must never be alike.
  std::string LabelOf(BankId id) const {
    const auto catalog = service_.catalog();
    const std::string& name = catalog->name(id);
    return catalog->Find(name) == id ? name : std::to_string(id);
  }

  Service& service_;
};

// The address to listen on. The library would say only that it failed, so this tries it first.
wire::Address UsableAddress(const Table& settings, bool try_port) {
  const Setting listen = settings.Require(
      "listen", fmt::format("Give HOST[:PORT], such as 127.0.0.1:{}", kDefaultPort));
  const auto resolve = [](auto& text) {
    return wire::Resolve(wire::HostPort::Parse(text, kDefaultPort));
  };
  for (const wire::Address& address : listen.Parse(resolve)) {
    // Distributions build the library's web server without IPv6.
    if (address.storage.ss_family != AF_INET) continue;
    wire::Address tried = address;
    if (!try_port) reinterpret_cast<sockaddr_in&>(tried.storage).sin_port = 0;
    const Fd probe = wire::NewSocket(tried);
    const int on = 1;
    setsockopt(probe.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (bind(probe.get(), tried.get(), tried.length) == 0) return address;
    const std::string reason = ErrnoText(errno);
    listen.Reject(fmt::format("cannot listen on {}: {}. Give another address or port",
                              address.Text(), reason));
  }
  listen.Reject("metrics are served over IPv4 only. Give an address such as 127.0.0.1");
}

}  // namespace

// The running daemon may have the port.
std::string Metrics::CheckAddress(const Table& settings) {
  return UsableAddress(settings, false).Text();
}

Metrics::Metrics(const Table& settings, Service& service)
    : address_(UsableAddress(settings, true)),
      collector_(std::make_shared<ServiceCollector>(service)),
      exposer_(std::in_place,
               std::vector<std::string>{"listening_ports", address_.Text(), "num_threads", "4",
                                        "request_timeout_ms", "5000"}) {
  reinterpret_cast<sockaddr_in&>(address_.storage).sin_port =
      htons(exposer_->GetListeningPorts().at(0));
  exposer_->RegisterCollectable(collector_);
  exposer_->RegisterCollectable(calls_);
}

// The server sees that it is to stop only every 2 s, or when called. Clients would wait that long.
Metrics::~Metrics() {
  try {
    const auto stopped = std::async(std::launch::async, [this] { exposer_.reset(); });
    while (stopped.wait_for(std::chrono::milliseconds(5)) != std::future_status::ready) {
      std::ignore = connect(wire::NewSocket(address_).get(), address_.get(), address_.length);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it stops all the same
  }
}

void Metrics::RecordCall(std::string_view method, Clock::duration taken) {
  // A call takes about 100 us, and a lease of many gigabytes seconds.
  static const prometheus::Histogram::BucketBoundaries kBuckets = {
      0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30};
  calls_->Add({{"method", std::string(method)}}, kBuckets)
      .Observe(std::chrono::duration<double>(taken).count());
}

}  // namespace mtier::daemon
