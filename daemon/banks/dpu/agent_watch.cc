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
// A poll that takes this long to fail has met silence, rather than a refusal.
constexpr auto kSilence = 1s;
constexpr auto kPollWait = kAgentTimeout + 500ms;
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

AgentWatch::Subscription AgentWatch::Follow(const std::string& remote_bank) {
  const MutexLock lock(mutex_);
  std::shared_ptr<Followed> followed = followed_[remote_bank].lock();
  if (!followed) followed_[remote_bank] = followed = std::make_shared<Followed>();
  return followed;
}

RemoteBankStatus AgentWatch::Status(const std::string& remote_bank) const {
  const MutexLock lock(mutex_);
  const auto entry = followed_.find(remote_bank);
  const Subscription followed = entry == followed_.end() ? nullptr : entry->second.lock();
  if (!followed) return {};
  RemoteBankStatus status = followed->status;
  const std::chrono::milliseconds grace(status.welcome.grace_ms());
  status.within_grace =
      status.ready() || (followed->lost_at && Clock::now() < *followed->lost_at + grace);
  return status;
}

std::optional<AgentEndpoint> AgentWatch::Endpoint(Deadline deadline) const {
  const MutexLock lock(mutex_);
  mutex_.Await(deadline, [&]() REQUIRES(mutex_) { return endpoint_ || !running_; });
  return running_ ? endpoint_ : std::nullopt;
}

void AgentWatch::Start() {
  const MutexLock lock(mutex_);
  if (!running_) thread_ = StartThread("agent-watch", [this] { Run(); });
  running_ = true;
}

void AgentWatch::Stop() {
  {
    const MutexLock lock(mutex_);
    if (!std::exchange(running_, false)) return;
    if (connection_) connection_->Break();
    mutex_.Notify();
  }
  eventfd_write(wake_.get(), 1);
  thread_.join();
}

void AgentWatch::RequestPoll() {
  const MutexLock lock(mutex_);
  eventfd_write(wake_.get(), 1);
  ++polls_requested_;
}

void AgentWatch::AwaitPoll(Deadline began) const {
  const MutexLock lock(mutex_);
  const uint64_t requested = polls_requested_;
  mutex_.Await(began + kPollWait,
               [&]() REQUIRES(mutex_) { return polls_done_ >= requested || silent_ || !running_; });
}

void AgentWatch::AwaitEndOfSilence(Deadline deadline) const {
  const MutexLock lock(mutex_);
  mutex_.Await(deadline, [&]() REQUIRES(mutex_) { return !silent_ || !running_; });
}

void AgentWatch::Run() {
  Clock::duration pause = kShortestPause;
  const MutexLock lock(mutex_);
  while (running_) {
    eventfd_t requests = 0;
    eventfd_read(wake_.get(), &requests);
    const uint64_t requested = polls_requested_;
    std::erase_if(followed_, [](const auto& entry) { return entry.second.expired(); });
    Replies replies;
    for (const auto& [name, followed] : followed_) replies[name];

    const Deadline began = Clock::now();
    std::optional<Failure> problem;
    try {
      const MutexUnlock unlock(mutex_);
      Poll(replies);
    } catch (const Failure& failure) {
      problem = failure;
      connection_.reset();
    }
    if (!running_) return;

    endpoint_.reset();
    if (!problem) endpoint_ = {connection_->address(), connection_->welcome()};
    std::map<std::string, std::string> news;  // for each bank, why it is offline, or ""
    for (const auto& [name, reply] : replies) {
      const std::shared_ptr<Followed> followed = followed_.at(name).lock();
      if (followed && Record(*followed, reply, problem)) news[name] = followed->status.problem;
    }
    silent_ = problem && Clock::now() - began >= kSilence;
    polls_done_ = requested;
    mutex_.Notify();

    const MutexUnlock unlock(mutex_);
    for (const auto& [name, why] : news) {
      if (why.empty()) spdlog::info("{} is ready", Subject(where_, name));
      if (!why.empty()) spdlog::warn("{} is offline: {}", Subject(where_, name), why);
    }
    std::array<pollfd, 2> events = {
        {{wake_.get(), POLLIN, 0}, {connection_ ? connection_->socket() : -1, POLLIN, 0}}};
    poll(events.data(), events.size(), problem ? MillisecondsUntil(began + pause) : -1);
    pause = problem ? std::min(2 * pause, kLongestPause) : kShortestPause;
  }
}

void AgentWatch::Poll(Replies& replies) {
  for (int tries = connection_ ? kTriesWhileOnline : 1;; --tries) {
    const Deadline began = Clock::now();
    try {
      if (!connection_) Dial();
      for (auto& [name, reply] : replies) {
        v1::AgentRequest request;
        request.mutable_find_bank()->set_bank(name);
        reply = connection_->Exchange(request);
      }
      return;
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
  const Deadline give_up = Clock::now() + kAgentTimeout;
  while (lookup_.wait_for(kWaitSlice) != std::future_status::ready) {
    const MutexLock lock(mutex_);
    if (!running_ || Clock::now() >= give_up) {
      throw wire::Broken(fmt::format("cannot look up {}: no answer yet", Quote(where_.host)));
    }
  }
  return lookup_.get();
}

void AgentWatch::SetConnection(std::unique_ptr<AgentConnection> connection) {
  const MutexLock lock(mutex_);
  if (connection && !running_) throw wire::Broken("mtierd is stopping");
  connection_ = std::move(connection);
}

bool AgentWatch::Record(Followed& followed, const v1::AgentReply& reply,
                        std::optional<Failure> problem) {
  const auto& banks = reply.find_bank().banks();
  if (!problem && reply.has_refusal()) {
    problem.emplace(CodeFromWire(reply.refusal().code()), Printable(reply.refusal().message()));
  } else if (!problem && (banks.empty() || !IsServed(banks[0]))) {
    problem.emplace(
        Code::kUnsupported,
        "an agent serves only its host and disk banks. Set remote_bank to one of those");
  }
  RemoteBankStatus& status = followed.status;
  if (problem) {
    if (status.ready()) followed.lost_at = Clock::now();
    status.problem = problem->what();
    return std::exchange(followed.logged, problem->code()) != problem->code();
  }
  const bool is_news = !status.ready() || status.welcome.boot_id() != endpoint_->welcome.boot_id();
  followed = {{*endpoint_, ""}};
  std::ranges::copy_if(banks, std::back_inserter(status.chain), IsServed);
  return is_news;
}

}  // namespace mtier::daemon
