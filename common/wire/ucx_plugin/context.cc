#include "common/wire/ucx_plugin/context.h"

#include <ifaddrs.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <ucs/sys/string.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <memory>
#include <string_view>

#include "common/failure.h"
#include "common/wire/ucx_plugin/log.h"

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

// Such as ",mlx5_0:1,mlx5_1:1".
std::string RdmaPorts() {
  std::string ports;
  std::error_code none;
  for (const auto& device : std::filesystem::directory_iterator("/sys/class/infiniband", none)) {
    for (const auto& port : std::filesystem::directory_iterator(device.path() / "ports", none)) {
      ports += "," + device.path().filename().string() + ":" + port.path().filename().string();
    }
  }
  return ports;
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

void SetDefaults(ucp_config_t* config, const Interface& interface) {
  const auto set = [config](const std::string& name, const std::string& value) {
    if (UsersSetting(name) == nullptr) ucp_config_modify(config, name.c_str(), value.c_str());
  };
  // Some versions take a transport's settings with its prefix, and some without.
  const auto set_tcp = [&set](const std::string& name, const std::string& value) {
    if (UsersTcpSetting(name) != nullptr) return;
    set(name, value);
    set("TCP_" + name, value);
  };
  const std::string rdma_ports = RdmaPorts();
  // Each worker listens on every device that it is allowed.
  set("NET_DEVICES", interface.name + rdma_ports);
  if (interface.ipv6) set_tcp("AF_PRIO", "inet6,inet");
  // Shared memory would reach between network namespaces, and past a firewall.
  set("TLS", "^sm,self");
  // The wire's own socket tells of a dead peer, and a timer would wake an idle wire.
  set("KEEPALIVE_INTERVAL", "inf");
  // A connect that blocked would outlast any timeout.
  set_tcp("CONN_NB", "y");
  set_tcp("RX_SEG_SIZE", SegmentSize());
  set_tcp("TX_SEG_SIZE", SegmentSize());
  // No zero-copy sends on TCP: if the peer dies in the middle of one, UCX 1.13 completes it twice
  // (in uct_tcp_ep_sendv), and aborts.
  set_tcp("MAX_IOV", "0");
  if (rdma_ports.empty()) {
    // Only RDMA gains from this cache.
    set("RCACHE_ENABLE", "n");
    // On TCP a rendezvous adds a round trip to each part, and saves no copy.
    set("RNDV_THRESH", "inf");
  }
}

Context NewContext(const Interface& interface) {
  ucp_config_t* config = nullptr;
  if (const ucs_status_t status = ucp_config_read(nullptr, nullptr, &config); status != UCS_OK) {
    Fail(Code::kUnsupported, "its settings are wrong: {}", Explain(status));
  }
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> owner(config, ucp_config_release);
  SetDefaults(config, interface);

  Context context;
  const ucp_params_t params{
      .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
      .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP,
      .mt_workers_shared = 1};
  if (const ucs_status_t status = ucp_init(&params, config, &context.handle); status != UCS_OK) {
    Fail(Code::kUnsupported, "it does not start on {}: {}", interface.name, Explain(status));
  }
  ucp_context_attr_t attributes{.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
  context.takes_gpu_memory = ucp_context_query(context.handle, &attributes) == UCS_OK &&
                             (attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) != 0;
  ucs_str_to_memunits(SegmentSize(), &context.segment_bytes);
  return context;
}

}  // namespace

const Context& ContextFor(int socket) {
  static auto& contexts = *new std::map<Interface, Context>;
  const Interface interface = InterfaceOf(socket);
  auto found = contexts.find(interface);
  if (found == contexts.end()) found = contexts.emplace(interface, NewContext(interface)).first;
  return found->second;
}

}  // namespace mtier::wire::ucx
