#include "daemon/banks/dpu/agent_peer.h"

#include "common/random.h"
#include "common/threads.h"
#include "common/wire/greeting.h"

namespace mtier::daemon {
namespace {

using namespace std::chrono_literals;

// Each has a connection of its own, since an agent answers one request at a time on each.
constexpr size_t kMaxCalls = 32;
// These may be slow, and leave room for the rest.
constexpr size_t kMaxLeaseCalls = 24;
constexpr size_t kMaxIdleConnections = 2;
constexpr int kTries = 4;
// An agent may rightly take long over a call. This often, it is asked whether it is still there.
constexpr auto kAskAfter = 1s;
constexpr auto kReleasePause = 200ms;

void RequireSameAgent(const Contact& seen, const v1::AgentWelcome& welcome) {
  if (welcome.boot_id() != seen.welcome.boot_id()) throw wire::Broken("it has restarted");
}

void RequireUnchanged(const Contact& seen, const std::optional<Contact>& now) {
  if (!now) throw wire::Broken("it went offline");
  RequireSameAgent(seen, now->welcome);
}

}  // namespace

void Wait::Check() const {
  if (cancelled()) Fail(Code::kUnavailable, "the call was cancelled");
  if (Clock::now() >= deadline) {
    Fail(Code::kTimeout, "the agent is there, but did not finish within {} s. Try again, with less",
         kLongest.count());
  }
}

// One of the calls that may be in progress.
class AgentPeer::Slot {
 public:
  Slot(AgentPeer& link, size_t limit, const Wait& wait) : link_(link) {
    std::unique_lock lock(link.mutex_);
    while (!link.call_ended_.wait_for(lock, kWaitSlice, [&] { return link.calls_ < limit; })) {
      lock.unlock();
      wait.Check();
      lock.lock();
    }
    ++link.calls_;
  }
  Slot(const Slot&) = delete;
  Slot& operator=(const Slot&) = delete;
  ~Slot() {
    const std::lock_guard lock(link_.mutex_);
    --link_.calls_;
    link_.call_ended_.notify_all();
  }

 private:
  AgentPeer& link_;
};

std::shared_ptr<AgentPeer> AgentPeer::To(const wire::HostPort& where,
                                         const wire::Security& security) {
  static std::mutex mutex;
  static std::map<std::pair<std::string, wire::Security>, std::weak_ptr<AgentPeer>> links;
  const std::lock_guard lock(mutex);
  std::weak_ptr<AgentPeer>& known = links[{where.Text(), security}];
  std::shared_ptr<AgentPeer> link = known.lock();
  if (!link) known = link = std::make_shared<AgentPeer>(where, security);
  return link;
}

AgentPeer::AgentPeer(const wire::HostPort& where, const wire::Security& security)
    : address_(where.Text()), security_(security), watch_(where, security) {}

void AgentPeer::Start() {
  watch_.Start();
  if (!releaser_.joinable()) releaser_ = StartThread("agent-release", [this] { SendReleases(); });
}

void AgentPeer::Stop() {
  releases_.Close();
  watch_.Stop();
  if (releaser_.joinable()) releaser_.join();
}

void AgentPeer::Refresh(Deadline deadline) {
  watch_.Await(watch_.Prompt(), std::min(deadline, Clock::now() + AgentWatch::kVisitWait));
}

v1::Holder AgentPeer::HolderOf(const Lessee& lessee) {
  const std::lock_guard lock(mutex_);
  if (const auto found = holders_.find(lessee.client); found != holders_.end()) {
    return found->second;
  }
  v1::Holder holder;
  holder.set_id(RandomBytes(kHolderIdBytes));
  holder.set_uid(lessee.uid);
  holder.set_pid(lessee.pid);
  holder.set_job(lessee.job);
  holder.set_command(lessee.command);
  return holders_[lessee.client] = holder;
}

std::string AgentPeer::KeyOf(const v1::Holder& holder) const {
  return wire::HolderKey(security_.key, holder.id());
}

void AgentPeer::Dismiss(uint64_t client) {
  const std::lock_guard lock(mutex_);
  const auto holder = holders_.extract(client);
  if (holder) releases_.Farewell(holder.mapped());
}

void AgentPeer::Release(const v1::Holder& holder, uint64_t lease, bool in_doubt) {
  releases_.Release(holder, lease, in_doubt);
}

void AgentPeer::Flush(Deadline deadline) {
  if (watch_.contact()) releases_.AwaitEmpty(deadline);
}

void AgentPeer::SendReleases() {
  const auto stopping = [this] { return releases_.AwaitClose(Clock::now()); };
  while (const std::optional<v1::AgentRequest> request = releases_.Next()) {
    const std::optional<Contact> contact = watch_.AwaitContact();
    if (!contact) return;
    try {
      Call(*contact, *request, {stopping});
    } catch (const Failure& failure) {
      // Any other refusal would only be repeated.
      if (failure.code() == Code::kUnavailable || failure.code() == Code::kTimeout) {
        releases_.AwaitClose(Clock::now() + kReleasePause);
        continue;
      }
    }
    releases_.Done(*request);
  }
}

v1::AgentReply AgentPeer::Call(const Contact& seen, const v1::AgentRequest& request,
                               const Wait& wait) {
  const Slot slot(*this, request.has_lease() ? kMaxLeaseCalls : kMaxCalls, wait);
  for (int tries = kTries;; --tries) {
    wait.Check();
    RequireUnchanged(seen, watch_.contact());
    try {
      v1::AgentReply reply = CallOnce(seen, request, wait);
      wire::ThrowIfRefusal(reply);
      return reply;
    } catch (const wire::Broken&) {
      {
        // They may be as stale as this one was.
        const std::lock_guard lock(mutex_);
        idle_.clear();
      }
      Refresh(wait.deadline);
      if (tries == 1) throw;
    }
  }
}

v1::AgentReply AgentPeer::CallOnce(const Contact& seen, const v1::AgentRequest& request,
                                   const Wait& wait) {
  std::unique_ptr<AgentConnection> connection = TakeConnection(seen);
  Deadline ask_at = Clock::now() + kAskAfter;
  v1::AgentReply reply = connection->Exchange(request, [&] {
    wait.Check();
    RequireUnchanged(seen, watch_.contact());
    if (Clock::now() < ask_at) return;
    watch_.Prompt();
    ask_at = Clock::now() + kAskAfter;
  });
  const std::lock_guard lock(mutex_);
  if (idle_.size() < kMaxIdleConnections) idle_.push_back(std::move(connection));
  return reply;
}

std::unique_ptr<AgentConnection> AgentPeer::TakeConnection(const Contact& seen) {
  std::unique_ptr<AgentConnection> connection;
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(idle_, [&](const auto& idle) {
      return idle->welcome().boot_id() != seen.welcome.boot_id();
    });
    if (!idle_.empty()) {
      connection = std::move(idle_.back());
      idle_.pop_back();
      return connection;
    }
  }
  connection = std::make_unique<AgentConnection>(seen.address);
  connection->Open(security_);
  RequireSameAgent(seen, connection->welcome());
  return connection;
}

}  // namespace mtier::daemon
