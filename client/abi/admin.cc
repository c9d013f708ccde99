// The C ABI: administration.
#include "client/abi/edge.h"
#include "common/text.h"

using namespace mtier;
using namespace mtier::client;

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
