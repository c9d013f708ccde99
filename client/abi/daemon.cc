// The C ABI: what the daemon says of itself, its banks and its clients, and its administration.
#include "client/abi/client.h"
#include "common/text.h"

using namespace mtier;
using namespace mtier::client;

namespace {

const char* KindName(v1::BankKind kind) {
  if (kind == v1::BANK_KIND_GPU) return "gpu";
  if (kind == v1::BANK_KIND_DISK) return "disk";
  if (kind == v1::BANK_KIND_DPU) return "dpu";
  return kind == v1::BANK_KIND_HOST ? "host" : "unknown";
}

void Visit(const v1::Bank& bank, void (*visit)(const mtier_bank_info*, void*), void* context) {
  std::vector<const char*> fallbacks;
  for (const std::string& fallback : bank.fallbacks()) fallbacks.push_back(fallback.c_str());
  const mtier_bank_info info = {
      .size = sizeof info,
      .id = bank.id(),
      .name = bank.name().c_str(),
      .kind = KindName(bank.kind()),
      .state = bank.state().c_str(),
      .detail = bank.detail().c_str(),
      .capacity_bytes = bank.capacity_bytes(),
      .leased_bytes = bank.leased_bytes(),
      .available_bytes = bank.available_bytes(),
      .peak_bytes = bank.peak_bytes(),
      .reserve_bytes = bank.reserve_bytes(),
      .fallbacks = fallbacks.data(),
      .fallback_count = static_cast<uint32_t>(fallbacks.size()),
      .overflow_bank_id =
          bank.has_overflow_bank_id() ? static_cast<int32_t>(bank.overflow_bank_id()) : -1,
      .written_bytes = bank.written_bytes(),
      .read_bytes = bank.read_bytes()};
  visit(&info, context);
}

void Visit(const v1::Client& client, void (*visit)(const mtier_client_info*, void*),
           void* context) {
  std::vector<mtier_holding> holdings;
  std::vector<const mtier_holding*> pointers;
  holdings.reserve(client.holdings_size());
  for (const v1::Holding& holding : client.holdings()) {
    holdings.push_back({sizeof(mtier_holding), holding.bank_id(), holding.leased_bytes(),
                        holding.active_bytes(), holding.written_bytes(), holding.read_bytes()});
    pointers.push_back(&holdings.back());
  }
  const mtier_client_info info = {.size = sizeof info,
                                  .pid = client.pid(),
                                  .uid = client.uid(),
                                  .holding_count = static_cast<uint32_t>(pointers.size()),
                                  .holdings = pointers.data(),
                                  .job = client.job().c_str(),
                                  .command = client.command().c_str(),
                                  .id = client.id()};
  visit(&info, context);
}

}  // namespace

mtier_status mtier_describe_daemon(mtier_client* client,
                                   void (*visit)(const mtier_daemon_info*, void*), void* context) {
  return Guard([&] {
    const std::shared_ptr<DaemonLink> link = SessionOf(client).connection().Open().link;
    const auto status = link->Call<v1::GetStatusResponse>("GetStatus", v1::GetStatusRequest());
    const mtier_daemon_info info = {.size = sizeof info,
                                    .protocol_version = status.protocol_version(),
                                    .version = status.version().c_str(),
                                    .socket = link->path().c_str(),
                                    .boot_id = status.boot_id().c_str(),
                                    .uptime_seconds = status.uptime_seconds(),
                                    .pid = status.pid(),
                                    .client_count = status.client_count(),
                                    .bank_count = status.bank_count()};
    Required(visit, "visit")(&info, context);
  });
}

mtier_status mtier_describe_bank(mtier_client* client, const char* bank,
                                 void (*visit)(const mtier_bank_info*, void*), void* context) {
  return Guard([&] {
    const auto found = SessionOf(client).supplier().Describe(BankText(bank), kHost);
    Visit(found.banks(0), Required(visit, "visit"), context);
  });
}

mtier_status mtier_list_banks(mtier_client* client, void (*visit)(const mtier_bank_info*, void*),
                              void* context) {
  return Guard([&] {
    const auto list = SessionOf(client).connection().Call<v1::ListBanksResponse>(
        "ListBanks", v1::ListBanksRequest());
    for (const v1::Bank& bank : list.banks()) Visit(bank, Required(visit, "visit"), context);
  });
}

mtier_status mtier_list_clients(mtier_client* client,
                                void (*visit)(const mtier_client_info*, void*), void* context) {
  return Guard([&] {
    const auto list = SessionOf(client).connection().Call<v1::ListClientsResponse>(
        "ListClients", v1::ListClientsRequest());
    for (const v1::Client& one : list.clients()) Visit(one, Required(visit, "visit"), context);
  });
}

mtier_status mtier_trim_clients(mtier_client* client, const char* bank, uint64_t* freed) {
  return Guard([&] {
    v1::TrimRequest request;
    request.set_bank(ValidUtf8(BankText(bank)));
    const auto response = SessionOf(client).connection().Call<v1::TrimResponse>("Trim", request);
    if (freed != nullptr) *freed = response.freed_bytes();
  });
}

mtier_status mtier_resize_bank(mtier_client* client, const char* bank, const char* size) {
  return Guard([&] {
    v1::ResizeRequest request;
    request.set_bank(ValidUtf8(BankText(Required(bank, "bank"))));
    request.set_size(ValidUtf8(Required(size, "size")));
    SessionOf(client).connection().Call<v1::ResizeResponse>("Resize", request);
  });
}

mtier_status mtier_reload_daemon(mtier_client* client) {
  return Guard([&] {
    SessionOf(client).connection().Call<v1::ReloadResponse>("Reload", v1::ReloadRequest());
  });
}
