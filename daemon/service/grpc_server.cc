#include "daemon/service/grpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>
#include <grpcpp/support/server_interceptor.h>
#include <spdlog/spdlog.h>

#include <climits>

#include "common/failure.h"
#include "common/protocol.h"
#include "common/text.h"
#include "daemon/service/broker.h"
#include "health.grpc.pb.h"
#include "mtier/v1/service.grpc.pb.h"

namespace mtier::daemon {
namespace {

namespace health = grpc::health::v1;
namespace hooks = grpc::experimental;

constexpr int kMaxRequestBytes = 256 << 10;
constexpr int kMaxCallsOnConnection = 64;
// More than leases can occupy, so that the releases they wait for still find a thread.
constexpr int kMaxThreads = 2 * Broker::kMaxLeasesInProgress;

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

// gRPC refuses an unknown method, or a request that does not parse, before any handler runs and
// with no message. This supplies one.
class Explainer final : public hooks::Interceptor {
 public:
  class Factory final : public hooks::ServerInterceptorFactoryInterface {
    Interceptor* CreateServerInterceptor(hooks::ServerRpcInfo*) override { return new Explainer; }
  };

  void Intercept(hooks::InterceptorBatchMethods* batch) override {
    using Point = hooks::InterceptionHookPoints;
    if (batch->QueryInterceptionHookPoint(Point::POST_RECV_MESSAGE)) {
      parsed_ = batch->GetRecvMessage() != nullptr;
    }
    if (batch->QueryInterceptionHookPoint(Point::PRE_SEND_STATUS)) {
      const grpc::StatusCode code = batch->GetSendStatus().error_code();
      if (code == grpc::StatusCode::INTERNAL && !parsed_) {
        batch->ModifySendStatus({grpc::StatusCode::INVALID_ARGUMENT,
                                 "the request is missing, or is not this method's message. Build "
                                 "it from mtier/v1/service.proto, with text in UTF-8"});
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

class TierService final : public v1::Tier::Service {
 public:
  TierService(const Catalog& catalog, Broker& broker, std::string boot_id)
      : catalog_(catalog), broker_(broker), boot_id_(std::move(boot_id)) {}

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
      for (BankId id = 0; id < catalog_.size(); ++id) *response->add_banks() = broker_.Describe(id);
    });
  }

  grpc::Status FindBank(grpc::ServerContext*, const v1::FindBankRequest* request,
                        v1::FindBankResponse* response) override {
    return Answer([&] {
      const auto node =
          request->has_numa_node() ? std::optional(request->numa_node()) : std::nullopt;
      const BankId first =
          request->bank().empty() ? catalog_.Choose(node) : catalog_.Find(request->bank());
      for (const BankId id : catalog_.Chain(first)) *response->add_banks() = broker_.Describe(id);
    });
  }

  grpc::Status ListClients(grpc::ServerContext* context, const v1::ListClientsRequest*,
                           v1::ListClientsResponse* response) override {
    return Answer([&] {
      Caller(*context);
      *response = broker_.ListClients();
    });
  }

  grpc::Status Lease(grpc::ServerContext* context, const v1::LeaseRequest* request,
                     v1::LeaseResponse* response) override {
    return Answer([&] {
      *response =
          broker_.Lease(Caller(*context), *request, [context] { return context->IsCancelled(); });
    });
  }

  grpc::Status Release(grpc::ServerContext* context, const v1::ReleaseRequest* request,
                       v1::ReleaseResponse*) override {
    return Answer([&] {
      const ClientId client = Caller(*context);
      for (const LeaseId lease : request->lease_ids()) broker_.Release(client, lease);
    });
  }

 private:
  ClientId Caller(const grpc::ServerContext& context) const {
    const auto found = context.client_metadata().find(kTokenHeader);
    if (found == context.client_metadata().end()) return broker_.Authenticate("");
    return broker_.Authenticate({found->second.data(), found->second.size()});
  }

  const Catalog& catalog_;
  Broker& broker_;
  std::string boot_id_;
  Deadline start_ = Clock::now();
};

}  // namespace

struct GrpcServer::Parts {
  Parts(const Catalog& catalog, Broker& broker, const std::string& boot_id)
      : service(catalog, broker, boot_id) {}

  TierService service;
  HealthService health;
  std::unique_ptr<grpc::Server> server;
};

GrpcServer::GrpcServer(const Catalog& catalog, Broker& broker, const std::string& boot_id)
    : parts_(std::make_unique<Parts>(catalog, broker, boot_id)) {
  // Protobuf would log a line for each malformed request, as many as a client cares to send.
  google::protobuf::SetLogHandler(nullptr);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  builder.RegisterService(&parts_->service);
  builder.RegisterService(&parts_->health);
  std::vector<std::unique_ptr<hooks::ServerInterceptorFactoryInterface>> interceptors;
  interceptors.push_back(std::make_unique<Explainer::Factory>());
  builder.experimental().SetInterceptorCreators(std::move(interceptors));
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxThreads));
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
