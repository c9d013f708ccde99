#include "common/wire/ucx_plugin/context.h"

#include <fmt/format.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <ucs/config/global_opts.h>
#include <ucs/sys/string.h>

#include <cerrno>
#include <cstdlib>
#include <map>
#include <memory>
#include <string_view>
#include <tuple>

#include "common/failure.h"
#include "common/wire/ucx_plugin/log.h"
#include "common/wire/ucx_plugin/registrar.h"

namespace mtier::wire::ucx {
namespace {

// Faster than both 64K, the default, and 1M.
constexpr const char* kSegmentSize = "256K";

struct Interface {
  auto operator<=>(const Interface&) const = default;

  std::string name;
  bool ipv6 = false;
};

// 4 bytes, 16 for IPv6 proper, or none.
std::string_view HostBytes(const sockaddr* address) {
  if (address != nullptr && address->sa_family == AF_INET) {
    const in_addr& host = reinterpret_cast<const sockaddr_in*>(address)->sin_addr;
    return {reinterpret_cast<const char*>(&host), sizeof host};
  }
  if (address == nullptr || address->sa_family != AF_INET6) return {};
  const in6_addr& host = reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
  const std::string_view bytes(reinterpret_cast<const char*>(&host), sizeof host);
  return IN6_IS_ADDR_V4MAPPED(&host) ? bytes.substr(sizeof host - sizeof(in_addr)) : bytes;
}

Interface InterfaceOf(int socket) {
  sockaddr_storage local{};
  socklen_t length = sizeof local;
  if (getsockname(socket, reinterpret_cast<sockaddr*>(&local), &length) != 0) {
    FailErrno(errno, "find a socket's address");
  }
  const std::string_view host = HostBytes(reinterpret_cast<sockaddr*>(&local));
  // Only one of 127.0.0.0/8 is listed.
  if (host.size() == sizeof(in_addr) && host[0] == IN_LOOPBACKNET) return {"lo"};

  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) FailErrno(errno, "list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (host.empty() || HostBytes(entry->ifa_addr) != host) continue;
    const std::string label = entry->ifa_name;  // such as eth0:1, for a second address
    return {label.substr(0, label.find(':')), host.size() == sizeof(in6_addr)};
  }
  Fail(Code::kUnsupported, "no network interface has the connection's address");
}

const char* UsersSetting(const std::string& name) { return std::getenv(("UCX_" + name).c_str()); }

const char* UsersTcpSetting(const std::string& name) {
  const char* value = UsersSetting("TCP_" + name);
  return value != nullptr ? value : UsersSetting(name);
}

const char* SegmentSize() {
  const char* users = UsersTcpSetting("RX_SEG_SIZE");
  return users != nullptr ? users : kSegmentSize;
}

void SetDefaults(ucp_config_t* config, const Interface& interface, const Options& options) {
  const auto set = [config](const std::string& name, const std::string& value) {
    if (UsersSetting(name) == nullptr) ucp_config_modify(config, name.c_str(), value.c_str());
  };
  // Some versions take a transport's settings with its prefix, and some without.
  const auto set_tcp = [&set](const std::string& name, const std::string& value) {
    if (UsersTcpSetting(name) != nullptr) return;
    set(name, value);
    set("TCP_" + name, value);
  };
  // Each worker listens on every device that it is allowed.
  std::vector<std::string> devices = options.rdma_ports;
  if (!options.needs.rdma) devices.push_back(interface.name);
  set("NET_DEVICES", fmt::to_string(fmt::join(devices, ",")));
  if (interface.ipv6) set_tcp("AF_PRIO", "inet6,inet");
  // Shared memory would reach between network namespaces, and past a firewall.
  set("TLS", options.needs.gpu_memory ? "^sm,self" : "^sm,self,cuda");
  // The wire's own socket tells of a dead peer, and a timer would wake an idle wire.
  set("KEEPALIVE_INTERVAL", "inf");
  // A connect that blocked would outlast any timeout.
  set_tcp("CONN_NB", "y");
  set_tcp("RX_SEG_SIZE", SegmentSize());
  set_tcp("TX_SEG_SIZE", SegmentSize());
  // No zero-copy sends on TCP: if the peer dies in the middle of one, UCX 1.13 completes it twice
  // (in uct_tcp_ep_sendv), and aborts.
  set_tcp("MAX_IOV", "0");
  if (options.rdma_ports.empty()) {
    // Only RDMA gains from this cache.
    set("RCACHE_ENABLE", "n");
    // On TCP a rendezvous adds a round trip to each part, and saves no copy.
    set("RNDV_THRESH", "inf");
  } else {
    // Left to itself, UCX would count on registering each part, and would rather copy it.
    set("RNDV_THRESH", std::to_string(kZeroCopyBytes));
    set("ZCOPY_THRESH", std::to_string(kZeroCopyBytes));
    // A worker has one peer, and one request at a time. The usual queues would lock 60 MiB each.
    for (const std::string prefix : {"", "IB_"}) set(prefix + "RX_QUEUE_LEN", "512");
  }
}

Context NewContext(const Interface& interface, const Options& options) {
  ucp_config_t* config = nullptr;
  if (const ucs_status_t status = ucp_config_read(nullptr, nullptr, &config); status != UCS_OK) {
    Fail(Code::kUnsupported, "its settings are wrong: {}", Explain(status));
  }
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> owner(config, ucp_config_release);
  SetDefaults(config, interface, options);

  Context context{options};
  const ucp_params_t params{
      .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
      .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP,
      .mt_workers_shared = 1};
  if (const ucs_status_t status = ucp_init(&params, config, &context.handle); status != UCS_OK) {
    Fail(Code::kUnsupported, "it does not start on {}: {}",
         options.needs.rdma ? "the RDMA devices (a container needs /dev/infiniband)"
                            : interface.name,
         Explain(status));
  }
  ucp_context_attr_t attributes{.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
  context.takes_gpu_memory = options.needs.gpu_memory &&
                             ucp_context_query(context.handle, &attributes) == UCS_OK &&
                             (attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) != 0;
  ucs_str_to_memunits(SegmentSize(), &context.segment_bytes);
  if (!options.rdma_ports.empty()) context.registrar = NewRegistrar(context.handle);
  return context;
}

}  // namespace

const Context& ContextFor(int socket, const Options& options) {
  static auto& contexts = *new std::map<std::tuple<Interface, bool, bool>, Context>;
  const Interface interface = InterfaceOf(socket);
  const std::tuple key(interface, options.needs.rdma, options.needs.gpu_memory);
  auto found = contexts.find(key);
  if (found == contexts.end()) found = contexts.emplace(key, NewContext(interface, options)).first;
  return found->second;
}

// "gda" is a part of the InfiniBand module that links to the CUDA one.
void LeaveOutCuda() {
  if (UsersSetting("MODULES") == nullptr) ucs_global_opts_set_value("MODULES", "^cuda,gda");
}

}  // namespace mtier::wire::ucx
