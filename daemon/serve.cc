#include "daemon/serve.h"

#include <spdlog/spdlog.h>
#include <sys/socket.h>
#include <systemd/sd-daemon.h>

#include <csignal>
#include <future>
#include <list>

#include "common/failure.h"
#include "common/protocol.h"
#include "common/signals.h"
#include "common/slurm.h"
#include "common/text.h"
#include "daemon/agent/server.h"
#include "daemon/banks/open.h"
#include "daemon/loop/listeners.h"
#include "daemon/metrics/metrics.h"
#include "daemon/service/gpu_opener.h"
#include "daemon/service/grpc_server.h"
#include "daemon/service/side_server.h"
#include "daemon/setup.h"
#include "daemon/systemd/manager.h"

namespace mtier::daemon {
namespace {

// A client that was let in on the side socket has its gRPC connection still to make.
constexpr unsigned kSideHeadroom = 32;
constexpr unsigned kGrpcHeadroom = 16;

// For `systemctl status`. Every later package looks for the last words before it restarts a daemon.
void ReportStatus(const Service& service) {
  const auto catalog = service.catalog();
  bool lossy = catalog->config.agent.has_value();
  for (const Catalog::Slot& slot : catalog->slots) {
    const BankFacts& facts = slot.bank->facts();
    lossy |= facts.kind == v1::BANK_KIND_GPU && !DescriptorStore::CanKeep(facts);
  }
  sd_notifyf(0, "STATUS=%zu clients, %zu shares%s", service.admin.CountClients(),
             service.shares.CountLocal(), lossy ? "; a restart can lose data" : "");
}

class Reloader {
 public:
  Reloader(const Flags& flags, Service& service, GpuOpener& gpus)
      : flags_(flags), service_(service), gpus_(gpus) {}

  /// From any thread. Throws Failure.
  void Reload() {
    const MutexLock lock(one_at_a_time_);
    try {
      Config config = LoadConfig(flags_);
      // The default disk bank is gone from the catalog if it could not be used at the start.
      if (config.banks.back().role != BankRole::kConfigured &&
          !service_.catalog()->Recognise(config.banks.back().name, v1::BANK_KIND_DISK)) {
        DropUnusableDefault(config.banks, true);
      }
      service_.admin.Reload(config);
    } catch (const Failure& failure) {
      spdlog::error("keeping the old configuration: {}", failure.what());
      Fail(failure.code(), "{}. The old configuration stays in force", failure.what());
    }
    gpus_.TryNow();
    for (const std::string& line : Summary(*service_.catalog())) spdlog::info("{}", line);
    ReportStatus(service_);
    spdlog::info("reloaded the configuration");
  }

  /// From the loop, which must not wait for a drive or a GPU.
  void ReloadInBackground() {
    if (queued_.exchange(true)) return;
    try {
      latest_ = std::async(std::launch::async, [this, earlier = std::move(latest_)]() mutable {
        earlier = {};  // waits for it
        queued_ = false;
        Reload();  // what it throws has been logged
      });
    } catch (const std::system_error& error) {
      queued_ = false;
      spdlog::error("keeping the old configuration: cannot start a thread: {}", error.what());
    }
  }

 private:
  const Flags& flags_;
  Service& service_;
  GpuOpener& gpus_;
  Mutex one_at_a_time_;
  std::atomic<bool> queued_ = false;
  std::future<void> latest_;
};

}  // namespace

void Serve(const Config& config, const Flags& flags, DescriptorStore& store, int supervisor) {
  const std::optional<agent::Settings> agent = ReadAgent(config);
  std::signal(SIGPIPE, SIG_IGN);
  // Before any thread starts, so that all inherit the mask.
  const sigset_t signals = SignalSet({SIGTERM, SIGINT, SIGHUP});
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::optional<SocketLock> lock;
  if (!GoesWithoutSocket(config, flags)) lock.emplace(config.socket);
  const std::string boot_id = NewToken();
  Service service(OpenCatalog(config, true), store);
  service.state.reaper.Start();
  const std::vector<BankId> banks = service.catalog()->ids();
  for (const BankId bank : banks) service.catalog()->bank(bank).Start();
  GpuOpener gpus(service, [&] { ReportStatus(service); });
  gpus.TryNow();
  service.recovery.RecoverShares();

  Reloader reloader(flags, service, gpus);
  GrpcServer::Hooks hooks = {.reload = [&] { reloader.Reload(); }};
  std::optional<Metrics> metrics;
  if (config.metrics) {
    metrics.emplace(*config.metrics, service);
    hooks.answered = std::bind_front(&Metrics::RecordCall, &*metrics);
  }
  EventLoop loop;
  SideServer side(loop, service, boot_id, flags.temporary);
  GrpcServer grpc(service, boot_id, hooks);
  std::optional<agent::Server> agent_server;
  if (agent) agent_server.emplace(loop, *agent, service, boot_id);
  std::list<Listener> listeners;
  if (lock) {
    listeners.emplace_back(loop, config.socket + kSideSocketSuffix, SOCK_SEQPACKET,
                           config.socket_mode,
                           AcceptPolicy{kSideHeadroom, std::bind_front(&SideServer::Adopt, &side),
                                        SideServer::Refuse});
    listeners.emplace_front(
        loop, config.socket, SOCK_STREAM, config.socket_mode,
        AcceptPolicy{kGrpcHeadroom, std::bind_front(&GrpcServer::Adopt, &grpc)});
  }

  const auto stop = [&] { loop.Stop(); };
  EventLoop::Source on_terminate;
  EventLoop::Source on_interrupt;
  if (supervisor >= 0 && !SlurmJob().empty()) {
    // Slurm may signal every process of a job, whose program still needs its daemon to finish.
    for (const int signal : {SIGQUIT, SIGUSR1, SIGUSR2}) std::signal(signal, SIG_IGN);
  } else {
    on_terminate = loop.OnSignal(SIGTERM, stop);
    on_interrupt = loop.OnSignal(SIGINT, stop);
  }
  const auto on_hangup = loop.OnSignal(SIGHUP, [&] { reloader.ReloadInBackground(); });
  EventLoop::Source supervisor_watch;
  if (supervisor >= 0) supervisor_watch = loop.OnReadable(supervisor, stop);
  EventLoop::Source publishers;
  if (!store.was_empty()) {
    publishers =
        loop.After(Recovery::kPublisherWait, [&] { service.recovery.StopAwaitingPublishers(); });
  }
  EventLoop::Source watchdog;
  if (const auto interval = WatchdogInterval()) {
    watchdog = loop.After(*interval, [&, interval] {
      // This shows that the loop turns, and that the service's lock can be had.
      ReportStatus(service);
      sd_notify(0, "WATCHDOG=1");
      watchdog.Restart(*interval);
    });
  }

  service.catalog()->Refresh(banks);
  for (const std::string& line : Summary(*service.catalog())) spdlog::info("{}", line);
  if (metrics) spdlog::info("metrics on http://{}/metrics", metrics->address());
  if (lock && lock->inherited()) service.recovery.ExpectDeclarations();
  spdlog::info("ready {}", lock ? "on " + Quote(config.socket) : "with " + NoSocketText());
  ReportStatus(service);
  sd_notify(0, "READY=1");
  if (supervisor >= 0) send(supervisor, "\n", 1, MSG_NOSIGNAL);
  loop.Run();

  sd_notify(0, "STOPPING=1");
  spdlog::info("stopping");
  gpus.Stop();
  if (lock) lock->KeepFile(!flags.temporary && service.recovery.HasHolders());
  listeners.clear();
  side.HangUp();
}

}  // namespace mtier::daemon
