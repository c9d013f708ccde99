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
#include "daemon/policy/allowance.h"
#include "daemon/service/router.h"
#include "health.grpc.pb.h"
#include "mtier/v1/service.grpc.pb.h"

namespace mtier::daemon {
namespace {

namespace health = grpc::health::v1;
namespace taps = grpc::experimental;

// Of a request, apart from the manifest that it may carry.
constexpr size_t kMaxRequestBytes = Allowance::kSmallBytes;
// For requests still arriving. Past it, gRPC cancels calls.
constexpr size_t kTransportBytes = 512 * kMiB;
// For the large requests being served, and as much again for the large replies being sent.
constexpr uint64_t kLargeMessageBytes = 256 * kMiB;
constexpr uint64_t kLargeReplyBytesOfClient = 64 * kMiB;
constexpr std::chrono::seconds kReplyRoomWait{20};
constexpr uint64_t kListedShareBytes = 512;
constexpr int kMaxCallsOnConnection = 64;
// More than leases can occupy, so that the releases they wait for still find a thread.
constexpr int kMaxThreads = 2 * Broker::kMaxLeasesInProgress;

constexpr char kUnreadable[] =
    "the request is missing, or is not this method's message. Build it from "
    "mtier/v1/service.proto, with text in UTF-8";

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

template <typename Body>
grpc::Status Answer(const google::protobuf::Message& request, const Body& body) {
  return Answer([&] {
    RequireSmall(request);
    body();
  });
}

// For a reply that may be large. Unlike a plain unary handler, this one lasts until the reply has
// been sent, and so can count it for as long as it takes memory.
template <typename Request, typename Response, typename Body>
grpc::Status AnswerAtLength(grpc::ServerUnaryStreamer<Request, Response>& stream,
                            const Body& body) {
  Request request;
  if (!stream.Read(&request)) return {grpc::StatusCode::INVALID_ARGUMENT, kUnreadable};
  return Answer(request, [&] {
    std::optional<Allowance::Portion> portion;
    stream.Write(body(request, portion));
  });
}

Broker::Cancelled Hangup(grpc::ServerContext* context) {
  return [context] { return context->IsCancelled(); };
}

std::string Token(const grpc::ServerContext& context) {
  const auto found = context.client_metadata().find(kTokenHeader);
  if (found == context.client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

// gRPC refuses an unknown method, or a request that does not parse, before any handler runs and
// with no message. This supplies one.
class Explainer final : public taps::Interceptor {
 public:
  class Factory final : public taps::ServerInterceptorFactoryInterface {
    Interceptor* CreateServerInterceptor(taps::ServerRpcInfo*) override { return new Explainer; }
  };

  void Intercept(taps::InterceptorBatchMethods* batch) override {
    using Point = taps::InterceptionHookPoints;
    if (batch->QueryInterceptionHookPoint(Point::POST_RECV_MESSAGE)) {
      parsed_ = batch->GetRecvMessage() != nullptr;
    }
    if (batch->QueryInterceptionHookPoint(Point::PRE_SEND_STATUS)) {
      const grpc::StatusCode code = batch->GetSendStatus().error_code();
      if (code == grpc::StatusCode::INTERNAL && !parsed_) {
        batch->ModifySendStatus({grpc::StatusCode::INVALID_ARGUMENT, kUnreadable});
      } else if (code == grpc::StatusCode::UNIMPLEMENTED) {
        batch->ModifySendStatus({code, "mtierd " MTIER_VERSION
                                       " has no such method. Install matching versions of mtier "
                                       "and mtierd"});
      }
    }
    batch->Proceed();
  }

 private:
  bool parsed_ = false;
};

class Stopwatch final : public taps::Interceptor {
 public:
  class Factory final : public taps::ServerInterceptorFactoryInterface {
   public:
    explicit Factory(const GrpcServer::Hooks& hooks) : hooks_(hooks) {}

    Interceptor* CreateServerInterceptor(taps::ServerRpcInfo* call) override {
      const std::string_view path = call->method();
      const std::string_view method = path.substr(path.rfind('/') + 1);
      // Callers choose the path, and must not be able to make up labels.
      const auto* known = google::protobuf::DescriptorPool::generated_pool()->FindMethodByName(
          fmt::format("{}.{}", v1::Tier::service_full_name(), method));
      return known == nullptr ? nullptr : new Stopwatch(hooks_, known->name());
    }

   private:
    const GrpcServer::Hooks& hooks_;
  };

  Stopwatch(const GrpcServer::Hooks& hooks, std::string_view method)
      : hooks_(hooks), method_(method) {}

  void Intercept(taps::InterceptorBatchMethods* batch) override {
    if (batch->QueryInterceptionHookPoint(taps::InterceptionHookPoints::PRE_SEND_STATUS)) {
      hooks_.answered(method_, Clock::now() - start_);
    }
    batch->Proceed();
  }

 private:
  const GrpcServer::Hooks& hooks_;
  const std::string_view method_;
  const Deadline start_ = Clock::now();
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
  TierService(const Catalog& catalog, Router& router, std::string boot_id,
              const GrpcServer::Hooks& hooks)
      : hooks_(hooks),
        catalog_(catalog),
        router_(router),
        broker_(router.broker()),
        boot_id_(std::move(boot_id)) {}

  grpc::Status GetStatus(grpc::ServerContext*, const v1::GetStatusRequest*,
                         v1::GetStatusResponse* response) override {
    return Answer([&] {
      const auto uptime = std::chrono::duration_cast<std::chrono::seconds>(Clock::now() - start_);
      response->set_version(MTIER_VERSION);
      response->set_protocol_version(kProtocolVersion);
      response->set_boot_id(boot_id_);
      response->set_pid(getpid());
      response->set_uptime_seconds(uptime.count());
      response->set_client_count(broker_.ClientCount());
      response->set_bank_count(catalog_.size());
    });
  }

  grpc::Status ListBanks(grpc::ServerContext*, const v1::ListBanksRequest*,
                         v1::ListBanksResponse* response) override {
    return Answer([&] {
      router_.Refresh();
      for (BankId id = 0; id < catalog_.size(); ++id) *response->add_banks() = broker_.Describe(id);
    });
  }

  grpc::Status FindBank(grpc::ServerContext* context, const v1::FindBankRequest* request,
                        v1::FindBankResponse* response) override {
    return Answer(*request, [&] { *response = router_.FindBank(Token(*context), *request); });
  }

  grpc::Status ListClients(grpc::ServerContext* context, const v1::ListClientsRequest* request,
                           v1::ListClientsResponse* response) override {
    return Answer(*request, [&] { *response = broker_.ListClients(Caller(*context)); });
  }

  grpc::Status Lease(grpc::ServerContext* context, const v1::LeaseRequest* request,
                     v1::LeaseResponse* response) override {
    return Answer(*request,
                  [&] { *response = router_.Lease(Caller(*context), *request, Hangup(context)); });
  }

  grpc::Status Release(grpc::ServerContext* context, const v1::ReleaseRequest* request,
                       v1::ReleaseResponse*) override {
    return Answer(*request, [&] { router_.Release(Caller(*context), *request); });
  }

  grpc::Status Declare(grpc::ServerContext* context, const v1::DeclareRequest* request,
                       v1::DeclareResponse*) override {
    return Answer(*request, [&] { broker_.Declare(Caller(*context), *request); });
  }

  grpc::Status Publish(grpc::ServerContext* context, const v1::PublishRequest* request,
                       v1::PublishResponse* response) override {
    return Answer([&] {
      const ClientId client = Caller(*context);
      const size_t bytes = request->manifest().size();
      RequireSmall(*request, bytes);
      // The request is in memory already, so waiting for room would save nothing.
      const Allowance::Portion portion(requests_, client, bytes, Clock::now(), Hangup(context));
      *response->mutable_share() = router_.Publish(client, *request, Hangup(context));
    });
  }

  grpc::Status StreamedAttach(
      grpc::ServerContext* context,
      grpc::ServerUnaryStreamer<v1::AttachRequest, v1::AttachResponse>* stream) override {
    return AnswerAtLength(*stream, [&](const v1::AttachRequest& request, auto& portion) {
      const ClientId client = Caller(*context);
      const Deadline deadline = Clock::now() + kReplyRoomWait;
      auto attachment = router_.Attach(client, request, Hangup(context), [&](size_t bytes) {
        portion.emplace(replies_, client, bytes, deadline, Hangup(context));
      });
      attachment.response.set_manifest(*attachment.manifest);
      return std::move(attachment.response);
    });
  }

  grpc::Status Unpublish(grpc::ServerContext* context, const v1::UnpublishRequest* request,
                         v1::UnpublishResponse*) override {
    return Answer(*request,
                  [&] { router_.Unpublish(Caller(*context), request->name(), Hangup(context)); });
  }

  grpc::Status StreamedListShares(
      grpc::ServerContext* context,
      grpc::ServerUnaryStreamer<v1::ListSharesRequest, v1::ListSharesResponse>* stream) override {
    return AnswerAtLength(*stream, [&](const v1::ListSharesRequest& request, auto& portion) {
      const ClientId client = Caller(*context);
      const Deadline deadline = Clock::now() + kReplyRoomWait;
      const auto make_room = [&](uint64_t shares) {
        portion.emplace(replies_, client, shares * kListedShareBytes, deadline, Hangup(context));
      };
      const uint64_t expected = request.has_name() ? 1 : broker_.ShareCount();
      make_room(expected);
      v1::ListSharesResponse response = router_.ListShares(client, request, Hangup(context));
      // How many the agents have is known only now.
      if (std::cmp_greater(response.shares_size(), expected)) make_room(response.shares_size());
      return response;
    });
  }

  grpc::Status Trim(grpc::ServerContext* context, const v1::TrimRequest* request,
                    v1::TrimResponse* response) override {
    return Answer(*request, [&] {
      response->set_freed_bytes(broker_.Trim(Caller(*context), request->bank(), Hangup(context)));
    });
  }

  grpc::Status Resize(grpc::ServerContext* context, const v1::ResizeRequest* request,
                      v1::ResizeResponse* response) override {
    return Answer(*request, [&] {
      *response->mutable_bank() = broker_.Resize(Caller(*context), *request, Hangup(context));
    });
  }

  grpc::Status Reload(grpc::ServerContext* context, const v1::ReloadRequest* request,
                      v1::ReloadResponse*) override {
    return Answer(*request, [&] {
      catalog_.access().RequireAdministrator(broker_.IdentityOf(Caller(*context)).credentials,
                                             "reload the configuration");
      hooks_.reload();
    });
  }

 private:
  ClientId Caller(const grpc::ServerContext& context) const {
    return broker_.Authenticate(Token(context));
  }

  const GrpcServer::Hooks& hooks_;
  const Catalog& catalog_;
  Router& router_;
  Broker& broker_;
  std::string boot_id_;
  Allowance requests_{kLargeMessageBytes, kLargeMessageBytes};
  Allowance replies_{kLargeMessageBytes, kLargeReplyBytesOfClient};
  Deadline start_ = Clock::now();
};

}  // namespace

struct GrpcServer::Parts {
  Parts(const Catalog& catalog, Router& router, const std::string& boot_id, Hooks given)
      : hooks(std::move(given)), service(catalog, router, boot_id, hooks) {}

  Hooks hooks;
  TierService service;
  HealthService health;
  std::unique_ptr<grpc::Server> server;
};

GrpcServer::GrpcServer(const Catalog& catalog, Router& router, const std::string& boot_id,
                       Hooks hooks)
    : parts_(std::make_unique<Parts>(catalog, router, boot_id, std::move(hooks))) {
  // Protobuf would log a line for each malformed request, as many as a client cares to send.
  google::protobuf::SetLogHandler(nullptr);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  builder.RegisterService(&parts_->service);
  builder.RegisterService(&parts_->health);
  std::vector<std::unique_ptr<taps::ServerInterceptorFactoryInterface>> interceptors;
  interceptors.push_back(std::make_unique<Explainer::Factory>());
  if (parts_->hooks.answered)
    interceptors.push_back(std::make_unique<Stopwatch::Factory>(parts_->hooks));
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
