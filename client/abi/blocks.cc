// The C ABI: clients and their blocks.
#include "client/abi/client.h"
#include "common/sizes.h"

using namespace mtier::client;

namespace {

constexpr mtier_connect_options kConnectDefaults = MTIER_CONNECT_OPTIONS_INIT;
constexpr mtier_allocate_options kAllocateDefaults = MTIER_ALLOCATE_OPTIONS_INIT;

mtier_allocate_options CheckedAllocateOptions(const mtier_allocate_options* options,
                                              uint32_t flags) {
  const auto given = CheckedOptions(options, kAllocateDefaults, flags);
  // If rubbish passed here, the field could never be given a meaning.
  if (given.reserved != 0) RefuseUnknownOption();
  return given;
}

}  // namespace

const char* mtier_version() { return MTIER_VERSION; }

mtier_status mtier_parse_size(const char* text, uint64_t* bytes) {
  return Guard([&] { *Required(bytes, "bytes") = mtier::ParseSize(Required(text, "text")); });
}

mtier_status mtier_connect(const mtier_connect_options* options, mtier_client** client) {
  return Guard([&] {
    *Required(client, "client") = nullptr;
    const auto given = CheckedOptions(options, kConnectDefaults, MTIER_OBSERVER);
    Settings settings = ReadSettings(given.socket, given.job, given.timeout_ms,
                                     (given.flags & MTIER_OBSERVER) != 0);
    auto session = std::make_unique<Session>(settings);
    const std::shared_ptr<DaemonLink> link = session->connection().Open().link;
    settings.sockets = {link->path()};
    settings.expects_daemon = !link->temporary();  // for forked children
    *client = new mtier_client{std::move(settings), session.release()};
  });
}

void mtier_disconnect(mtier_client* client) {
  if (client == nullptr) return;
  DetachAllocators(client);
  Session* session = client->session;
  delete client;
  if (!session->Inherited())
    Guard([&] { Session::DestroyWhenIdle(std::unique_ptr<Session>(session)); });
}

mtier_status mtier_allocate(mtier_client* client, const char* bank, uint64_t bytes,
                            const mtier_allocate_options* options, mtier_block* block,
                            uint32_t* bank_id) {
  return Guard([&] {
    *Required(block, "block") = kNoBlock;
    const auto given =
        CheckedAllocateOptions(options, MTIER_NO_WAIT | MTIER_FOR_SHARE | MTIER_ADDRESSABLE);
    const BlockRequest request = {.bank = BankText(bank),
                                  .size = bytes,
                                  .device = CheckedDevice(given.device),
                                  .addressable = (given.flags & MTIER_ADDRESSABLE) != 0,
                                  .dedicated = (given.flags & MTIER_FOR_SHARE) != 0};
    Arena& arena = SessionOf(client).arena();
    *block = (given.flags & MTIER_NO_WAIT) != 0 ? arena.chooser().AllocateCached(request)
                                                : arena.chooser().Allocate(request);
    if (*block == kNoBlock) {
      return Report(MTIER_WOULD_BLOCK, "the cache has no room. Call again without MTIER_NO_WAIT");
    }
    if (bank_id != nullptr) *bank_id = arena.Locate(*block).bank_id;
    return MTIER_OK;
  });
}

mtier_status mtier_allocate_many(mtier_client* client, const char* bank, const uint64_t* sizes,
                                 size_t count, const mtier_allocate_options* options,
                                 mtier_block* blocks, uint32_t* bank_ids) {
  return Guard([&] {
    const auto wanted = CheckedArray(sizes, count, kMaxBlocks, "sizes");
    if (count > 0) std::fill_n(Required(blocks, "blocks"), count, kNoBlock);
    for (size_t i = 0; i < count; ++i) {
      const mtier_status status = mtier_allocate(client, bank, wanted[i], options, &blocks[i],
                                                 bank_ids != nullptr ? &bank_ids[i] : nullptr);
      if (status == MTIER_OK) continue;
      while (i > 0) SessionOf(client).Free(std::exchange(blocks[--i], kNoBlock), {});
      return status;
    }
    return MTIER_OK;
  });
}

mtier_status mtier_free(mtier_client* client, mtier_block block, const mtier_stream* streams,
                        size_t stream_count) {
  return Guard([&] { SessionOf(client).Free(block, CheckedStreams(streams, stream_count)); });
}

mtier_status mtier_free_many(mtier_client* client, const mtier_block* blocks, size_t count) {
  return Guard([&] {
    mtier_status last = MTIER_OK;
    for (const mtier_block block : CheckedArray(blocks, count, kMaxBlocks, "blocks")) {
      if (const mtier_status status = mtier_free(client, block, nullptr, 0)) last = status;
    }
    return last;
  });
}

mtier_status mtier_block_describe(mtier_client* client, mtier_block block, mtier_block_info* info) {
  return Guard([&] {
    const Arena::Location place = SessionOf(client).arena().Locate(block);
    const uint64_t address =
        place.segment->addressable() ? place.segment->address() + place.offset : 0;
    Fill(info, {.bank_id = place.bank_id,
                .bytes = place.size,
                .address = reinterpret_cast<void*>(address),
                .device = place.segment->device()});
  });
}

mtier_status mtier_block_view(mtier_client* client, mtier_block block, int32_t device,
                              void** address) {
  return Guard([&] {
    *Required(address, "address") = SessionOf(client).View(block, CheckedDevice(device));
  });
}

mtier_status mtier_reserve(mtier_client* client, const char* bank, uint64_t bytes,
                           const mtier_allocate_options* options) {
  return Guard([&] {
    const auto given = CheckedAllocateOptions(options, 0);
    SessionOf(client).Reserve({BankText(bank), bytes, CheckedDevice(given.device)});
  });
}
