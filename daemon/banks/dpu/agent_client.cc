#include "daemon/banks/dpu/agent_client.h"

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
// Leaves room for one last silence within a client's default time-out of 30 s.
constexpr auto kLongestCall = 25s;
// An agent may rightly take long over a call. This often, it is asked whether it is still there.
constexpr auto kAskAfter = 1s;
constexpr auto kReleasePause = 200ms;

void RequireTimeLeft(const CallContext& call) {
  call.ThrowIfCancelled();
  if (Clock::now() < call.start + kLongestCall) return;
  Fail(Code::kTimeout, "the agent is there, but did not finish within {} s. Try again, with less",
       kLongestCall.count());
}

void RequireSameAgent(const AgentEndpoint& seen, const v1::AgentWelcome& welcome) {
  if (welcome.boot_id() != seen.welcome.boot_id()) throw wire::Broken("it has restarted");
}

void RequireUnchanged(const AgentEndpoint& seen, const std::optional<AgentEndpoint>& now) {
  if (!now) throw wire::Broken("it went offline");
  RequireSameAgent(seen, now->welcome);
}

}  // namespace

// One of the calls that may be in progress.
class AgentClient::CallSlot {
 public:
  CallSlot(AgentClient& agent, size_t limit, const CallContext& call) : agent_(agent) {
    const MutexLock lock(agent.mutex_);
    const auto is_free = [&]() REQUIRES(agent.mutex_) { return agent.calls_ < limit; };
    agent.mutex_.Await(call, call.start + kLongestCall, is_free);
    ++agent.calls_;  // past the deadline too, since the call then fails at once
  }
  CallSlot(const CallSlot&) = delete;
  CallSlot& operator=(const CallSlot&) = delete;
  ~CallSlot() {
    const MutexLock lock(agent_.mutex_);
    --agent_.calls_;
    agent_.mutex_.Notify();
  }

 private:
  AgentClient& agent_;
};

std::shared_ptr<AgentClient> AgentClient::To(const wire::HostPort& where,
                                             const wire::Security& security) {
  static Mutex mutex;
  static std::map<std::pair<std::string, wire::Security>, std::weak_ptr<AgentClient>> agents;
  const MutexLock lock(mutex);
  std::erase_if(agents, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<AgentClient>& known = agents[{where.Text(), security}];
  std::shared_ptr<AgentClient> agent = known.lock();
  if (!agent) known = agent = std::make_shared<AgentClient>(where, security);
  return agent;
}

void AgentClient::Start() {
  watch_.Start();
  if (!releaser_.joinable()) releaser_ = StartThread("agent-release", [this] { SendReleases(); });
}

void AgentClient::Stop() {
  releases_.Close();
  watch_.Stop();
  if (releaser_.joinable()) releaser_.join();
}

void AgentClient::Refresh(const CallContext& call) {
  watch_.RequestPoll();
  if (Clock::now() < call.start + kLongestCall) watch_.AwaitPoll(Clock::now());
}

v1::Holder AgentClient::HolderOf(const Identity& client) {
  const MutexLock lock(mutex_);
  if (const auto found = holders_.find(client.id); found != holders_.end()) {
    return found->second;
  }
  v1::Holder holder;
  holder.set_id(RandomBytes(kHolderIdBytes));
  holder.set_uid(client.credentials.uid);
  holder.set_pid(client.pid);
  holder.set_job(client.job);
  holder.set_command(client.program());
  return holders_[client.id] = holder;
}

std::string AgentClient::KeyOf(const v1::Holder& holder) const {
  return wire::HolderKey(security_.key, holder.id());
}

void AgentClient::ForgetClient(ClientId client) {
  const MutexLock lock(mutex_);
  const auto holder = holders_.extract(client);
  if (holder) releases_.Farewell(holder.mapped());
}

void AgentClient::AwaitReleases(Deadline deadline) {
  if (watch_.Endpoint()) releases_.AwaitEmpty(deadline);
}

void AgentClient::SendReleases() {
  const auto stopping = [this] { return releases_.AwaitClose(Clock::now()); };
  while (const std::optional<v1::AgentRequest> request = releases_.Next()) {
    const std::optional<AgentEndpoint> endpoint = watch_.Endpoint(Deadline::max());
    if (!endpoint) return;
    try {
      Call({.cancelled = stopping}, *endpoint, *request);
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

v1::AgentReply AgentClient::Call(const CallContext& call, const AgentEndpoint& seen,
                                 const v1::AgentRequest& request) {
  const CallSlot slot(*this, request.has_lease() ? kMaxLeaseCalls : kMaxCalls, call);
  for (int tries = kTries;; --tries) {
    RequireTimeLeft(call);
    RequireUnchanged(seen, watch_.Endpoint());
    try {
      v1::AgentReply reply = CallOnce(call, seen, request);
      wire::ThrowIfRefusal(reply);
      return reply;
    } catch (const wire::Broken&) {
      {
        // They may be as stale as this one was.
        const MutexLock lock(mutex_);
        idle_.clear();
      }
      Refresh(call);
      if (tries == 1) throw;
    }
  }
}

v1::AgentReply AgentClient::CallOnce(const CallContext& call, const AgentEndpoint& seen,
                                     const v1::AgentRequest& request) {
  std::unique_ptr<AgentConnection> connection = TakeConnection(seen);
  Deadline ask_at = Clock::now() + kAskAfter;
  v1::AgentReply reply = connection->Exchange(request, [&] {
    RequireTimeLeft(call);
    RequireUnchanged(seen, watch_.Endpoint());
    if (Clock::now() < ask_at) return;
    watch_.RequestPoll();
    ask_at = Clock::now() + kAskAfter;
  });
  const MutexLock lock(mutex_);
  if (idle_.size() < kMaxIdleConnections) idle_.push_back(std::move(connection));
  return reply;
}

std::unique_ptr<AgentConnection> AgentClient::TakeConnection(const AgentEndpoint& seen) {
  std::unique_ptr<AgentConnection> connection;
  {
    const MutexLock lock(mutex_);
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
