#include "daemon/service/grpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>
#include <grpcpp/support/server_interceptor.h>
#include <spdlog/spdlog.h>

#include <climits>
#include <utility>

#include "common/failure.h"
#include "common/protocol.h"
#include "common/text.h"
#include "daemon/policy/message_budget.h"
#include "daemon/service/service.h"
#include "health.grpc.pb.h"
#include "mtier/v1/service.grpc.pb.h"

namespace mtier::daemon {
namespace {

namespace health = grpc::health::v1;

// Of a request, apart from the manifest that it may carry.
constexpr size_t kMaxRequestBytes = MessageBudget::kSmallBytes;
// For requests still arriving. Past it, gRPC cancels calls.
constexpr size_t kTransportBytes = 512 * kMiB;
// For the large requests being served, and as much again for the large replies being sent.
constexpr uint64_t kLargeMessageBytes = 256 * kMiB;
constexpr uint64_t kLargeReplyBytesOfClient = 64 * kMiB;
constexpr uint64_t kListedShareBytes = 512;
constexpr int kMaxCallsOnConnection = 64;
// More than leases can occupy, so that the releases they wait for still find a thread.
constexpr int kMaxThreads = 2 * kMaxLeasesInProgress;

constexpr char kUnreadable[] =
    "the request is missing, or is not this method's message. Build it from "
    "mtier/v1/service.proto, with text in UTF-8";
constexpr char kUnknownMethod[] =
    "mtierd " MTIER_VERSION " has no such method. Install matching versions of mtier and mtierd";

template <typename Body>
grpc::Status Answer(const Body& body) {
  try {
    body();
    return grpc::Status::OK;
  } catch (const Failure& failure) {
    spdlog::debug("refused a call: {}", Printable(failure.what()));
    return {static_cast<grpc::StatusCode>(failure.code()), failure.what()};
  } catch (const std::exception& error) {
    spdlog::error("a call failed: {}", Printable(error.what()));
    return {grpc::StatusCode::INTERNAL, fmt::format("mtierd failed: {}", error.what())};
  }
}

// A call may wait, and holds its request meanwhile. `exempt` bytes of it are bounded elsewhere.
void RequireSmall(const google::protobuf::Message& request, size_t exempt = 0) {
  if (const size_t bytes = request.ByteSizeLong() - exempt; bytes > kMaxRequestBytes) {
    Fail(Code::kOutOfMemory, "the request has {} bytes. Send at most {}", bytes, kMaxRequestBytes);
  }
}

std::string Token(const grpc::ServerContext& context) {
  const auto found = context.client_metadata().find(kTokenHeader);
  if (found == context.client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

bool IsTierMethod(const std::string& name) {
  return google::protobuf::DescriptorPool::generated_pool()->FindMethodByName(
             fmt::format("{}.{}", v1::Tier::service_full_name(), name)) != nullptr;
}

// Times a call. Also supplies a message where gRPC refuses an unknown method, or a request that
// does not parse, before any handler runs.
class CallInterceptor final : public grpc::experimental::Interceptor {
 public:
  class Factory final : public grpc::experimental::ServerInterceptorFactoryInterface {
   public:
    explicit Factory(const GrpcServer::Hooks& hooks) : hooks_(hooks) {}
    Interceptor* CreateServerInterceptor(grpc::experimental::ServerRpcInfo* call) override {
      return new CallInterceptor(hooks_, call->method());
    }

   private:
    const GrpcServer::Hooks& hooks_;
  };

  CallInterceptor(const GrpcServer::Hooks& hooks, std::string_view path)
      : hooks_(hooks), method_(path.substr(path.rfind('/') + 1)) {}

  void Intercept(grpc::experimental::InterceptorBatchMethods* batch) override {
    using Point = grpc::experimental::InterceptionHookPoints;
    if (batch->QueryInterceptionHookPoint(Point::POST_RECV_MESSAGE)) {
      parsed_ = batch->GetRecvMessage() != nullptr;
    }
    if (batch->QueryInterceptionHookPoint(Point::PRE_SEND_STATUS)) {
      const grpc::StatusCode code = batch->GetSendStatus().error_code();
      if (code == grpc::StatusCode::INTERNAL && !parsed_) {
        batch->ModifySendStatus({grpc::StatusCode::INVALID_ARGUMENT, kUnreadable});
      } else if (code == grpc::StatusCode::UNIMPLEMENTED) {
        batch->ModifySendStatus({code, kUnknownMethod});
      }
      // Callers choose the path, and must not be able to make up labels.
      if (hooks_.answered && IsTierMethod(method_)) {
        hooks_.answered(method_, Clock::now() - start_);
      }
    }
    batch->Proceed();
  }

 private:
  const GrpcServer::Hooks& hooks_;
  const std::string method_;
  const Deadline start_ = Clock::now();
  bool parsed_ = false;
};

class HealthService final : public health::Health::Service {
  grpc::Status Check(grpc::ServerContext*, const health::HealthCheckRequest* request,
                     health::HealthCheckResponse* response) override {
    return Answer([&] {
      if (!request->service().empty() && request->service() != v1::Tier::service_full_name()) {
        Fail(Code::kNotFound, "there is no service {}. Ask about {}", Quote(request->service()),
             v1::Tier::service_full_name());
      }
      response->set_status(health::HealthCheckResponse::SERVING);
    });
  }
};

class TierService final : public v1::Tier::WithStreamedUnaryMethod_Attach<
                              v1::Tier::WithStreamedUnaryMethod_ListShares<v1::Tier::Service>> {
 public:
  TierService(daemon::Service& service, std::string boot_id, const GrpcServer::Hooks& hooks)
      : hooks_(hooks), service_(service), boot_id_(std::move(boot_id)) {}

  grpc::Status GetStatus(grpc::ServerContext*, const v1::GetStatusRequest*,
                         v1::GetStatusResponse* response) override {
    return Answer([&] {
      const auto uptime = std::chrono::duration_cast<std::chrono::seconds>(Clock::now() - start_);
      response->set_version(MTIER_VERSION);
      response->set_protocol_version(kProtocolVersion);
      response->set_boot_id(boot_id_);
      response->set_pid(getpid());
      response->set_uptime_seconds(uptime.count());
      response->set_client_count(service_.admin.CountClients());
      response->set_bank_count(service_.catalog()->size());
    });
  }

  grpc::Status ListBanks(grpc::ServerContext*, const v1::ListBanksRequest*,
                         v1::ListBanksResponse* response) override {
    return Answer([&] {
      const auto catalog = service_.catalog();
      catalog->Refresh(catalog->ids());
      for (const BankId id : catalog->ids()) *response->add_banks() = service_.admin.Describe(id);
    });
  }

  grpc::Status FindBank(grpc::ServerContext* context, const v1::FindBankRequest* request,
                        v1::FindBankResponse* response) override {
    return Answer([&] {
      RequireSmall(*request);
      // A caller with no token is told of every bank, as root is.
      const Identity client = service_.FindClient(Token(*context)).value_or(Identity());
      *response = service_.admin.FindBank(client, *request);
    });
  }

  grpc::Status ListClients(grpc::ServerContext* context, const v1::ListClientsRequest* request,
                           v1::ListClientsResponse* response) override {
    return Answer([&] {
      const CallContext call = Admit(context, *request);
      *response = service_.admin.ListClients(&call.client.credentials);
    });
  }

  grpc::Status Lease(grpc::ServerContext* context, const v1::LeaseRequest* request,
                     v1::LeaseResponse* response) override {
    return Answer([&] { *response = service_.leases.Lease(Admit(context, *request), *request); });
  }

  grpc::Status Release(grpc::ServerContext* context, const v1::ReleaseRequest* request,
                       v1::ReleaseResponse*) override {
    return Answer([&] {
      const ClientId client = Admit(context, *request).client.id;
      for (const LeaseId lease : request->lease_ids()) service_.leases.Release(client, lease);
    });
  }

  grpc::Status Declare(grpc::ServerContext* context, const v1::DeclareRequest* request,
                       v1::DeclareResponse*) override {
    return Answer([&] { service_.recovery.Declare(Admit(context, *request).client, *request); });
  }

  grpc::Status Publish(grpc::ServerContext* context, const v1::PublishRequest* request,
                       v1::PublishResponse* response) override {
    return Answer([&] {
      const size_t bytes = request->manifest().size();
      const CallContext call = Admit(context, *request, bytes);
      // The request is in memory already, so waiting for room would save nothing.
      const MessageBudget::Reservation room(requests_, call, bytes, Clock::now());
      *response->mutable_share() = service_.shares.Publish(call, *request);
    });
  }

  grpc::Status StreamedAttach(
      grpc::ServerContext* context,
      grpc::ServerUnaryStreamer<v1::AttachRequest, v1::AttachResponse>* stream) override {
    return AnswerAtLength(context, *stream,
                          std::bind_front(&ShareDirectory::Attach, &service_.shares));
  }

  grpc::Status Unpublish(grpc::ServerContext* context, const v1::UnpublishRequest* request,
                         v1::UnpublishResponse*) override {
    return Answer([&] { service_.shares.Unpublish(Admit(context, *request), request->name()); });
  }

  grpc::Status StreamedListShares(
      grpc::ServerContext* context,
      grpc::ServerUnaryStreamer<v1::ListSharesRequest, v1::ListSharesResponse>* stream) override {
    return AnswerAtLength(context, *stream, [&](auto& call, auto& request, auto make_room) {
      const uint64_t expected = request.has_name() ? 1 : service_.shares.CountLocal();
      make_room(expected * kListedShareBytes);
      v1::ListSharesResponse response = service_.shares.List(call, request);
      // How many the agents have is known only now.
      const uint64_t listed = response.shares_size();
      if (listed > expected) make_room(listed * kListedShareBytes);
      return response;
    });
  }

  grpc::Status Trim(grpc::ServerContext* context, const v1::TrimRequest* request,
                    v1::TrimResponse* response) override {
    return Answer([&] {
      response->set_freed_bytes(service_.admin.Trim(Admit(context, *request), request->bank()));
    });
  }

  grpc::Status Resize(grpc::ServerContext* context, const v1::ResizeRequest* request,
                      v1::ResizeResponse* response) override {
    return Answer([&] {
      *response->mutable_bank() = service_.admin.Resize(Admit(context, *request), *request);
    });
  }

  grpc::Status Reload(grpc::ServerContext* context, const v1::ReloadRequest* request,
                      v1::ReloadResponse*) override {
    return Answer([&] {
      service_.catalog()->access().RequireAdministrator(Admit(context, *request).client.credentials,
                                                        "reload the configuration");
      hooks_.reload();
    });
  }

 private:
  // Checks the request's size and the caller's token.
  CallContext Admit(grpc::ServerContext* context, const google::protobuf::Message& request,
                    size_t exempt_bytes = 0) const {
    RequireSmall(request, exempt_bytes);
    std::optional<Identity> client = service_.FindClient(Token(*context));
    if (client) return {std::move(*client), [context] { return context->IsCancelled(); }};
    Fail(Code::kPermission,
         "this call needs the token of an open connection to the side socket (the socket's path "
         "plus \"{}\") as the metadata \"{}\"",
         kSideSocketSuffix, kTokenHeader);
  }

  // For a reply that may be large. Unlike a plain unary handler, this one lasts until the reply has
  // been sent, and so can count it for as long as it takes memory.
  template <typename Request, typename Response, typename Body>
  grpc::Status AnswerAtLength(grpc::ServerContext* context,
                              grpc::ServerUnaryStreamer<Request, Response>& stream,
                              const Body& body) {
    Request request;
    if (!stream.Read(&request)) return {grpc::StatusCode::INVALID_ARGUMENT, kUnreadable};
    return Answer([&] {
      const CallContext call = Admit(context, request);
      std::optional<MessageBudget::Reservation> room;
      stream.Write(body(call, request, [&](uint64_t bytes) {
        room.emplace(replies_, call, bytes, call.deadline());
      }));
    });
  }

  const GrpcServer::Hooks& hooks_;
  daemon::Service& service_;
  std::string boot_id_;
  MessageBudget requests_{kLargeMessageBytes, kLargeMessageBytes};
  MessageBudget replies_{kLargeMessageBytes, kLargeReplyBytesOfClient};
  Deadline start_ = Clock::now();
};

}  // namespace

struct GrpcServer::Parts {
  Parts(Service& served, const std::string& boot_id, Hooks given)
      : hooks(std::move(given)), service(served, boot_id, hooks) {}

  Hooks hooks;
  TierService service;
  HealthService health;
  std::unique_ptr<grpc::Server> server;
};

GrpcServer::GrpcServer(Service& service, const std::string& boot_id, Hooks hooks)
    : parts_(std::make_unique<Parts>(service, boot_id, std::move(hooks))) {
  // Protobuf would log a line for each malformed request, as many as a client cares to send.
  google::protobuf::SetLogHandler(nullptr);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  builder.RegisterService(&parts_->service);
  builder.RegisterService(&parts_->health);
  std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>> interceptors;
  interceptors.push_back(std::make_unique<CallInterceptor::Factory>(parts_->hooks));
  builder.experimental().SetInterceptorCreators(std::move(interceptors));
  builder.SetMaxReceiveMessageSize(kMaxManifestBytes + kMaxRequestBytes);
  builder.SetResourceQuota(
      grpc::ResourceQuota().SetMaxThreads(kMaxThreads).Resize(kTransportBytes));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxCallsOnConnection);
  // Clients read only during a call, so they would not answer a ping between calls.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, INT_MAX);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.SetSyncServerOption(grpc::ServerBuilder::CQ_TIMEOUT_MSEC, INT_MAX);
  parts_->server = builder.BuildAndStart();
  if (!parts_->server) Fail(Code::kInternal, "cannot start the gRPC server");
}

GrpcServer::~GrpcServer() { parts_->server->Shutdown(std::chrono::system_clock::now()); }

void GrpcServer::Adopt(Fd connection) {
  grpc::AddInsecureChannelFromFd(parts_->server.get(), connection.Release());
}

}  // namespace mtier::daemon
