#include "client/connection/connection.h"

#include <thread>

namespace mtier::client {
namespace {

using namespace std::chrono_literals;

// Between looks for a new daemon, which grants nothing until running clients have had one.
constexpr Clock::duration kFirstPause = 5ms;
constexpr Clock::duration kLongestPause = 100ms;
// For reporting traffic, and trying again what the daemon did not answer.
constexpr Clock::duration kTick = 1s;

Clock::duration Longer(Clock::duration pause) {
  return std::clamp(2 * pause, kFirstPause, kLongestPause);
}

}  // namespace

std::optional<Connection::Current> Connection::Peek() {
  const std::lock_guard lock(mutex_);
  if (link_) link_->Drain();
  if (link_ && link_->open()) return Current{link_, first_epoch_ + link_->reloads()};
  if (!lost_at_) lost_at_ = Clock::now();
  return std::nullopt;
}

Connection::Current Connection::Open() {
  if (std::optional<Current> current = Peek()) return *current;
  const std::unique_lock connecting(connecting_, settings_.timeout);
  if (!connecting) FailSilent();
  if (std::optional<Current> current = Peek()) return *current;

  std::shared_ptr<DaemonLink> link = Connect();
  const std::lock_guard lock(mutex_);
  Wake();  // first, since it may fail
  // Bank names mean something on one daemon only, so never wander to another.
  settings_.sockets = {link->path()};
  settings_.expects_daemon = !link->temporary();
  first_epoch_ = NextEpoch();
  link_ = std::move(link);
  lost_at_.reset();
  return {link_, first_epoch_};
}

std::shared_ptr<DaemonLink> Connection::Connect() {
  std::unique_lock lock(mutex_);
  const bool again = link_ != nullptr;
  const uint64_t epoch = NextEpoch();
  // Closing one that has declared would look like this client's death.
  const bool resumed = next_link_ && next_link_->DaemonLives();
  if (!resumed) next_link_ = std::make_shared<DaemonLink>(settings_.timeout, [this] { Wake(); });
  std::shared_ptr<DaemonLink> link = next_link_;
  if (closing_) link->CancelCalls();
  lock.unlock();
  try {
    if (!resumed) link->Connect(settings_);
  } catch (...) {
    lock.lock();
    next_link_.reset();
    throw;
  }
  if (again && !settings_.observer) {
    holdings_.Declare(link);
    // Before anyone else is given the link.
    const auto list = link->Call<v1::ListBanksResponse>("ListBanks", v1::ListBanksRequest());
    arena_.banks().Renumber(BanksOf(list.banks()), epoch);
  }
  lock.lock();
  next_link_.reset();
  return link;
}

Connection::Current Connection::Get() {
  for (auto pause = kFirstPause;; pause = Longer(pause)) {
    try {
      return Open();
    } catch (const Failure& failure) {
      const std::lock_guard lock(mutex_);
      if (failure.code() != Code::kUnavailable || settings_.observer || !settings_.expects_daemon ||
          (lost_at_ && Clock::now() >= *lost_at_ + settings_.timeout)) {
        throw;
      }
    }
    std::this_thread::sleep_for(pause);
  }
}

void Connection::SendReleases() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<DaemonLink> link = link_;
  lock.unlock();
  if (link) link->SendReleases();
}

void Connection::NoteTraffic() {
  if (!unreported_traffic_ && !unreported_traffic_.exchange(true)) {
    task_.Schedule(Clock::now() + kTick);
  }
}

void Connection::ReportTraffic() {
  if (const auto current = unreported_traffic_ ? Peek() : std::nullopt) Report(*current->link, 0);
}

// `sequence` is that of the notice which this answers, if any.
void Connection::Report(DaemonLink& link, uint64_t sequence) {
  unreported_traffic_ = false;
  v1::Report report;
  report.set_sequence(sequence);
  for (const auto& [bank_id, activity] : arena_.banks().TakeActivity()) {
    v1::Holding& holding = *report.add_holdings();
    holding.set_bank_id(bank_id);
    holding.set_active_bytes(activity.active_bytes);
    holding.set_written_bytes(activity.written_bytes);
    holding.set_read_bytes(activity.read_bytes);
  }
  agents_.ReportPaths(report);
  link.Report(report);
}

void Connection::Stop() {
  std::unique_lock lock(mutex_);
  closing_ = true;
  if (link_) link_->CancelCalls();
  if (next_link_) next_link_->CancelCalls();
  lock.unlock();
  task_.Stop();
}

void Connection::Serve() {
  try {
    const std::shared_ptr<DaemonLink> link = Peek().value_or(Current()).link;
    if (served_ && served_ != link) {
      arena_.banks().AbandonLost();
      unanswered_ = 0;
    }
    served_ = link;
    if (link) return Answer(link);
    std::unique_lock lock(mutex_);
    const bool expects_daemon = settings_.expects_daemon && !settings_.observer;
    lock.unlock();
    if (!expects_daemon && holdings_.empty()) return;
    task_.Schedule(Clock::now() + (pause_ = Longer(pause_)));
    Open();
  } catch (const std::exception&) {
    // Nobody here can be told. The daemon stops waiting, and asks again when it next needs to.
    task_.Schedule(Clock::now() + kTick);
  }
}

void Connection::Answer(const std::shared_ptr<DaemonLink>& link) {
  pause_ = {};
  task_.Schedule(Deadline::max(), link->side_socket());
  // A lease may have been granted just as the last daemon went.
  holdings_.Declare(link);
  if (const std::optional<v1::Notice> notice = link->TakeNotice()) {
    if (notice->reloaded()) arena_.banks().ForgetRoutes();
    const auto& bank_ids = notice->trim_bank_ids();
    trim_is_over_ = arena_.cache().BeginTrim({bank_ids.begin(), bank_ids.end()});
    unanswered_ = notice->sequence();
  }
  const bool trimming = unanswered_ != 0 && !trim_is_over_();
  // During a trim too, since these may be all that another client's lease is waiting for.
  if (!link->SendReleases()) task_.Schedule(Clock::now() + kTick);
  if (trimming) return task_.Schedule(Clock::now() + SegmentCache::kReleasePause);
  if (unanswered_ != 0 || unreported_traffic_) Report(*link, std::exchange(unanswered_, 0));
}

Supplier::Bank BankOf(uint32_t id, v1::BankKind kind, const std::string& name) {
  return {id, kind, name, kind == v1::BANK_KIND_HOST || kind == v1::BANK_KIND_GPU};
}

std::vector<Supplier::Bank> BanksOf(const google::protobuf::RepeatedPtrField<v1::Bank>& described) {
  std::vector<Supplier::Bank> banks;
  // A name means a retired bank only if no other has it.
  for (const bool retired : {false, true}) {
    for (const v1::Bank& bank : described) {
      if ((bank.state() == "retired") != retired) continue;
      banks.push_back(BankOf(bank.id(), bank.kind(), bank.name()));
    }
  }
  return banks;
}

}  // namespace mtier::client
