#include "daemon/banks/dpu/agent_watch.h"

#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/eventfd.h>

#include <array>
#include <cerrno>

#include "common/text.h"
#include "common/threads.h"

namespace mtier::daemon {
namespace {

using namespace std::chrono_literals;

// From the start of one dial to the start of the next.
constexpr Clock::duration kShortestPause = 50ms;
constexpr Clock::duration kLongestPause = 1s;
// A visit that takes this long to fail has met silence, rather than a refusal.
constexpr auto kSilence = 1s;
// One damaged frame, or a connection gone stale, does not make an agent offline.
constexpr int kTriesWhileOnline = 4;
constexpr size_t kMaxAddresses = 8;

Fd NewEventFd() {
  Fd made(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!made) FailErrno(errno, "make an eventfd");
  return made;
}

bool IsServed(const v1::Bank& bank) {
  return bank.kind() == v1::BANK_KIND_HOST || bank.kind() == v1::BANK_KIND_DISK;
}

std::string Subject(const wire::HostPort& where, const std::string& remote_bank) {
  const std::string agent = "agent " + where.Text();
  return remote_bank.empty() ? agent : fmt::format("bank {} of {}", Quote(remote_bank), agent);
}

}  // namespace

AgentWatch::AgentWatch(wire::HostPort where, wire::Security security)
    : where_(std::move(where)), security_(std::move(security)), wake_(NewEventFd()) {}

void AgentWatch::Follow(const std::string& remote_bank) {
  const std::lock_guard lock(mutex_);
  followed_.try_emplace(remote_bank);
}

Sighting AgentWatch::Look(const std::string& remote_bank) const {
  const std::lock_guard lock(mutex_);
  const Followed& followed = followed_.at(remote_bank);
  Sighting sighting = followed.sighting;
  const std::chrono::milliseconds grace(sighting.welcome.grace_ms());
  sighting.within_grace =
      sighting.ready() || (followed.lost_at && Clock::now() < *followed.lost_at + grace);
  return sighting;
}

std::optional<Contact> AgentWatch::contact() const {
  const std::lock_guard lock(mutex_);
  return contact_;
}

std::optional<Contact> AgentWatch::AwaitContact() const {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return contact_ || !running_; });
  return running_ ? contact_ : std::nullopt;
}

void AgentWatch::Start() {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(running_, true)) thread_ = StartThread("agent-watch", [this] { Run(); });
}

void AgentWatch::Stop() {
  {
    const std::lock_guard lock(mutex_);
    if (!std::exchange(running_, false)) return;
    if (connection_) connection_->Break();
  }
  eventfd_write(wake_.get(), 1);
  changed_.notify_all();
  thread_.join();
}

uint64_t AgentWatch::Prompt() {
  const std::lock_guard lock(mutex_);
  eventfd_write(wake_.get(), 1);
  return ++prompted_;
}

void AgentWatch::Await(uint64_t visit, Deadline deadline) const {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [&] { return visited_ >= visit || silent_ || !running_; });
}

void AgentWatch::AwaitSound(Deadline deadline) const {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [&] { return !silent_ || !running_; });
}

void AgentWatch::Run() {
  Clock::duration pause = kShortestPause;
  std::unique_lock lock(mutex_);
  while (running_) {
    eventfd_t prompts = 0;
    eventfd_read(wake_.get(), &prompts);
    const uint64_t visit = prompted_;
    lock.unlock();

    const Deadline began = Clock::now();
    Survey survey;
    std::optional<Failure> problem;
    try {
      survey = Visit(connection_ != nullptr);
    } catch (const Failure& failure) {
      problem = failure;
      SetConnection(nullptr);
    }

    lock.lock();
    if (!running_) return;
    contact_.reset();
    if (!problem) contact_ = {connection_->address(), connection_->welcome()};
    std::vector<std::optional<News>> news;
    for (const auto& [name, reply] : survey) news.push_back(Record(name, reply));
    if (problem) {
      for (const auto& [name, followed] : followed_) news.push_back(RecordProblem(name, *problem));
    }
    silent_ = problem && Clock::now() - began >= kSilence;
    visited_ = visit;
    changed_.notify_all();
    lock.unlock();

    for (const std::optional<News>& item : news) {
      if (item) spdlog::log(item->good ? spdlog::level::info : spdlog::level::warn, item->text);
    }
    Sleep(problem ? std::optional(began + pause) : std::nullopt);
    pause = problem ? std::min(2 * pause, kLongestPause) : kShortestPause;
    lock.lock();
  }
}

AgentWatch::Survey AgentWatch::Visit(bool was_online) {
  Survey survey;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [name, followed] : followed_) survey[name];
  }
  for (int tries = was_online ? kTriesWhileOnline : 1;; --tries) {
    const Deadline began = Clock::now();
    try {
      if (!connection_) Dial();
      for (auto& [name, reply] : survey) {
        v1::AgentRequest request;
        request.mutable_find_bank()->set_bank(name);
        reply = connection_->Exchange(request);
      }
      return survey;
    } catch (const wire::Broken&) {
      if (tries == 1 || Clock::now() - began >= kSilence) throw;
      SetConnection(nullptr);
    }
  }
}

void AgentWatch::Dial() {
  const std::vector<wire::Address> addresses = Resolve();
  const size_t count = std::min(addresses.size(), kMaxAddresses);
  std::exception_ptr reason;
  for (size_t i = 0; i < count; ++i) {
    try {
      SetConnection(std::make_unique<AgentConnection>(addresses[i]));
      return connection_->Open(security_);
    } catch (const Failure& failure) {
      // What an agent said is worth more than another address's silence.
      if (!reason || failure.code() != Code::kUnavailable) reason = std::current_exception();
    }
  }
  std::rethrow_exception(reason);
}

// A look-up cannot be interrupted, so it has a thread that nobody joins. One that outlasts this
// dial serves the next.
std::vector<wire::Address> AgentWatch::Resolve() {
  if (!lookup_.valid()) {
    using Task = std::packaged_task<std::vector<wire::Address>()>;
    const auto task = std::make_shared<Task>([where = where_] { return wire::Resolve(where); });
    StartThread("agent-lookup", [task] { (*task)(); }).detach();
    lookup_ = task->get_future();
  }
  const Deadline give_up = Clock::now() + kAgentPatience;
  while (lookup_.wait_for(kWaitSlice) != std::future_status::ready) {
    const std::lock_guard lock(mutex_);
    if (!running_ || Clock::now() >= give_up) {
      throw wire::Broken(fmt::format("cannot look up {}: no answer yet", Quote(where_.host)));
    }
  }
  return lookup_.get();
}

void AgentWatch::SetConnection(std::unique_ptr<AgentConnection> connection) {
  const std::lock_guard lock(mutex_);
  if (connection && !running_) throw wire::Broken("mtierd is stopping");
  connection_ = std::move(connection);
}

void AgentWatch::Sleep(std::optional<Deadline> until) const {
  std::array<pollfd, 2> events = {
      {{wake_.get(), POLLIN, 0}, {connection_ ? connection_->socket() : -1, POLLIN, 0}}};
  poll(events.data(), events.size(), until ? MillisecondsUntil(*until) : -1);
}

std::optional<AgentWatch::News> AgentWatch::Record(const std::string& remote_bank,
                                                   const v1::AgentReply& reply) {
  if (reply.has_refusal()) {
    return RecordProblem(
        remote_bank, {CodeFromWire(reply.refusal().code()), Printable(reply.refusal().message())});
  }
  const auto& banks = reply.find_bank().banks();
  if (banks.empty() || !IsServed(banks[0])) {
    return RecordProblem(remote_bank, {Code::kUnsupported,
                                       "an agent serves only its host and disk banks. Set "
                                       "remote_bank to one of those"});
  }
  Followed& followed = followed_.at(remote_bank);
  const bool news = !followed.sighting.ready() ||
                    followed.sighting.welcome.boot_id() != contact_->welcome.boot_id();
  followed = {{*contact_, ""}};
  std::ranges::copy_if(banks, std::back_inserter(followed.sighting.chain), IsServed);
  if (!news) return std::nullopt;
  return News{true, Subject(where_, remote_bank) + " is ready"};
}

std::optional<AgentWatch::News> AgentWatch::RecordProblem(const std::string& remote_bank,
                                                          const Failure& problem) {
  Followed& followed = followed_.at(remote_bank);
  if (followed.sighting.ready()) followed.lost_at = Clock::now();
  followed.sighting.problem = problem.what();
  if (std::exchange(followed.logged, problem.code()) == problem.code()) return std::nullopt;
  return News{false,
              fmt::format("{} is offline: {}", Subject(where_, remote_bank), problem.what())};
}

}  // namespace mtier::daemon
