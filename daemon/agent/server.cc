#include "daemon/agent/server.h"

#include <spdlog/spdlog.h>

#include "common/random.h"
#include "common/threads.h"
#include "common/wire/rdma.h"
#include "common/wire/ucx.h"

namespace mtier::daemon::agent {
namespace {

// More than the Unix sockets keep, so that mtierctl still gets in when the network does not.
constexpr unsigned kHeadroom = 48;
// A UCX address takes a few hundred bytes for each device.
constexpr size_t kMaxHelloBytes = 16 << 10;

void CheckHello(const v1::AgentHello& hello, const std::string& key_name, bool encrypt) {
  if (hello.protocol_version() != kAgentProtocolVersion) {
    Fail(Code::kUnsupported,
         "the caller speaks agent protocol version {}, and the agent, mtierd {}, speaks "
         "version {}. Install matching versions on the nodes and the agent",
         hello.protocol_version(), MTIER_VERSION, kAgentProtocolVersion);
  }
  const bool daemon = hello.role() == v1::ROLE_DAEMON;
  const bool data = hello.role() == v1::ROLE_DATA;
  if ((!daemon && !data && hello.role() != v1::ROLE_CONTROL) ||
      hello.holder_id().size() != (daemon ? 0 : kHolderIdBytes) ||
      (!hello.ucx_address().empty() && !(data && hello.in_clear()))) {
    Fail(Code::kInvalidArgument,
         "the hello's role, holder_id or ucx_address is wrong. See mtier/v1/agent.proto");
  }
  if (wire::KeyName(hello.holder_id()) != key_name) {
    Fail(Code::kPermission,
         "the hello is not of the caller whose key was proved. See mtier/v1/agent.proto");
  }
  if (hello.in_clear() == encrypt) {
    Fail(Code::kUnsupported,
         "the agent has encrypt = {}, and the node's bank has encrypt = {}. Give both the same",
         encrypt, !encrypt);
  }
}

v1::AgentReply MakeWelcome(const Settings& settings, const std::string& boot_id) {
  v1::AgentReply reply;
  v1::AgentWelcome& welcome = *reply.mutable_welcome();
  welcome.set_boot_id(boot_id);
  welcome.set_grace_ms(static_cast<uint32_t>(settings.grace.count()));
  welcome.set_chunk_bytes(settings.chunk);
  welcome.set_queue_depth(settings.queue_depth);
  welcome.set_has_ucx(wire::HasUcx());
  if (welcome.has_ucx() && !wire::RdmaPorts().empty()) {
    welcome.set_rdma_problem(wire::LockLimitProblem());
    welcome.set_has_rdma(welcome.rdma_problem().empty());
  }
  return reply;
}

// Sends it over `wire`, which then becomes the one that the hello asked for.
void SendWelcome(std::unique_ptr<wire::Wire>& wire, int socket, const v1::AgentHello& hello,
                 v1::AgentReply reply, wire::Timeout timeout) {
  if (hello.ucx_address().empty()) {
    wire::Send(*wire, reply);
    if (hello.in_clear()) wire = std::make_unique<wire::TcpWire>(socket, timeout);
    return;
  }
  std::unique_ptr<wire::UcxWire> ucx;
  try {
    ucx = wire::OpenUcxWire(socket, timeout);
  } catch (const Failure& failure) {
    Fail(failure.code(), "the agent {}", failure.what());
  }
  reply.mutable_welcome()->set_ucx_address(ucx->address());
  reply.mutable_welcome()->set_ucx_tag(RandomId());
  wire::Send(*wire, reply);
  ucx->Connect(hello.ucx_address(), reply.welcome().ucx_tag());
  wire = std::move(ucx);
}

}  // namespace

Server::Server(EventLoop& loop, const Settings& settings, Service& service,
               const std::string& boot_id)
    : welcome_(MakeWelcome(settings, boot_id)),
      context_{settings, service},
      handshakes_(loop, settings.token, [this](IncomingConnection& incoming) { Admit(incoming); }) {
  const AcceptPolicy policy = {
      kHeadroom, [this](Fd socket) { handshakes_.Adopt(std::move(socket)); },
      [this](const Fd& socket, const Failure& why) { handshakes_.Reject(socket, why); }};
  for (Port& port : OpenPorts(settings)) {
    acceptors_.emplace_back(loop, std::move(port.socket), policy);
    spdlog::info("agent listening on {} ({})", port.address, settings.Summary());
  }
}

Server::~Server() {
  acceptors_.clear();
  const MutexLock lock(mutex_);
  for (const Connection& connection : connections_) ShutDown(connection.incoming.socket.get());
  {
    const MutexUnlock unlock(mutex_);
    context_.clients.Stop();
  }
  while (!connections_.empty()) emptied_.wait(mutex_);
  if (last_finished_.joinable()) last_finished_.join();
}

void Server::Admit(IncomingConnection& incoming) {
  const MutexLock lock(mutex_);
  if (connections_.size() >= kMaxConnections) {
    Fail(Code::kUnavailable,
         "the agent is at its limit of {} connections. End some clients, or lower its queue_depth",
         kMaxConnections);
  }
  const auto connection = connections_.insert(connections_.end(), {std::move(incoming)});
  try {
    connection->thread = StartThread("agent-peer", [this, connection] { Run(connection); });
  } catch (const Failure& failure) {
    incoming = std::move(connection->incoming);
    connections_.erase(connection);
    Fail(Code::kUnavailable, "the agent {}", failure.what());
  }
}

void Server::Run(ConnectionRef connection) {
  IncomingConnection& incoming = connection->incoming;
  const wire::Timeout timeout = context_.settings.timeout();
  wire::KeepAlive(incoming.socket.get(), timeout);
  try {
    wire::TcpWire tcp(incoming.socket.get(), timeout);
    wire::Send(tcp, v1::Handshake());
    const std::string key_name = incoming.tls->key_name();
    std::unique_ptr<wire::Wire> wire =
        std::make_unique<wire::TlsWire>(std::move(*incoming.tls), tcp);
    try {
      const auto hello = wire::Receive<v1::AgentHello>(*wire, kMaxHelloBytes);
      CheckHello(hello, key_name, context_.settings.encrypt);
      Serve(incoming.socket.get(), hello, wire);
    } catch (const wire::Broken&) {
      throw;
    } catch (const Failure& failure) {
      context_.log.Warn(fmt::format("refused {}: {}", incoming.address, failure.what()));
      wire::Send(*wire, RefusalOf(failure));
    }
  } catch (const wire::Corrupted& corrupted) {
    context_.log.Warn(fmt::format("dropped {}: {}", incoming.address, corrupted.what()));
  } catch (const wire::Broken& broken) {
    spdlog::debug("agent: {} has gone: {}", incoming.address, Printable(broken.what()));
  } catch (const std::exception& error) {
    context_.log.Warn(fmt::format("dropped {}: {}", incoming.address, error.what()));
  }
  if (std::thread earlier = Remove(connection); earlier.joinable()) earlier.join();
}

std::thread Server::Remove(ConnectionRef connection) {
  const MutexLock lock(mutex_);
  std::thread earlier = std::exchange(last_finished_, std::move(connection->thread));
  connections_.erase(connection);
  if (connections_.empty()) emptied_.notify_one();
  return earlier;
}

void Server::Serve(int socket, const v1::AgentHello& hello, std::unique_ptr<wire::Wire>& wire) {
  v1::AgentReply reply = welcome_;
  const auto welcome = [&] {
    SendWelcome(wire, socket, hello, reply, context_.settings.timeout());
  };
  if (hello.role() == v1::ROLE_DAEMON) {
    welcome();
    ServeDaemonConnection(context_, *wire, socket);
  }
  RemoteClientTable::Connection connection(context_.clients, hello, socket);
  if (hello.role() == v1::ROLE_CONTROL) {
    if (const std::shared_ptr<ClientSession> session = connection.session()) {
      for (const LeaseId lease : session->Leases()) reply.mutable_welcome()->add_lease_ids(lease);
    }
    welcome();
    ServeControlConnection(context_, *wire, connection);
  }
  welcome();
  ServeDataConnection(context_, *wire, connection);
}

}  // namespace mtier::daemon::agent
