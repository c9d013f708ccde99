#include "python_client/native/block.h"

#include <algorithm>

#include "python_client/native/streams.h"

namespace mtier::python {
namespace {

void FreeAfter(Client& client, mtier_block id, std::vector<mtier_stream> streams) {
  {
    const GilReleased released;  // it may unpin a segment, which waits for the GPU
    if (mtier_free(client.get(), id, streams.data(), streams.size()) != MTIER_UNSUPPORTED) return;
  }
  client.refused_frees.emplace_back(id, std::move(streams));
}

void RecordStream(Block& block, const mtier_stream& stream) {
  block.viewed = true;
  const auto same = [&](const mtier_stream& known) {
    return known.handle == stream.handle && known.device == stream.device;
  };
  if (std::ranges::none_of(block.streams, same)) block.streams.push_back(stream);
}

void RecordCurrentStreams(Block& block) {
  for (const mtier_stream& stream : CurrentStreams()) RecordStream(block, stream);
}

void Free(Block& block) {
  if (std::exchange(block.freed, true)) return;
  if (block.viewed) RecordCurrentStreams(block);
  FreeAfter(block.owner(), block.id, block.streams);
}

mtier_block_info Describe(const Block& block) {
  mtier_block_info info = MTIER_BLOCK_INFO_INIT;
  Check(mtier_block_describe(block.owner().get(), block.id, &info));
  return info;
}

template <auto kField>
auto Described(const Block& block) {
  return Describe(block).*kField;
}

void* View(Block& block, int32_t device) {
  void* address = nullptr;
  {
    const GilReleased released;
    Check(mtier_block_view(block.owner().get(), block.id, device, &address));
  }
  block.viewed = true;
  RecordCurrentStreams(block);
  return address;
}

void CheckWhole(const Block& block) {
  const mtier_span nothing = {block.id};
  const GilReleased released;
  Check(mtier_read(block.owner().get(), &nothing, 1, nullptr, nullptr));
}

}  // namespace

Block::~Block() {
  if (listed) owner().blocks.erase(*listed);
  if (weak_references != nullptr) PyObject_ClearWeakRefs(this);
  if (Py_IsInitialized()) Free(*this);  // at exit the kernel does it sooner
}

std::shared_ptr<mtier_block> NewBlockSlot(const Client& client) {
  return {new mtier_block(0), [connection = client.connection](const mtier_block* id) {
            if (*id != 0) mtier_free(connection->get(), *id, nullptr, 0);
            delete id;
          }};
}

Ref AdoptBlock(Client& client, mtier_block id, bool is_share) {
  Ref made = New<Block>(client, id);
  auto& block = FromPython<Block>(made.get());
  if (!is_share) block.listed = client.blocks.insert(client.blocks.end(), &block);
  const mtier_block_info info = Describe(block);
  block.bank_id = info.bank_id;
  block.mapped = info.address != nullptr;
  return made;
}

Ref Allocate(Client& client, const BankRef& bank, uint64_t bytes, int32_t device, uint32_t flags) {
  for (const auto& [refused, streams] : std::exchange(client.refused_frees, {})) {
    FreeAfter(client, refused, streams);
  }
  mtier_allocate_options options = {sizeof options, flags | MTIER_NO_WAIT, device};
  mtier_block id = 0;
  const mtier_status status =
      mtier_allocate(client.get(), bank.c_str(), bytes, &options, &id, nullptr);
  if (status == MTIER_WOULD_BLOCK) {
    options.flags = flags;
    const auto slot = NewBlockSlot(client);
    Interruptibly([=, connection = client.connection] {
      Check(mtier_allocate(connection->get(), bank.c_str(), bytes, &options, slot.get(), nullptr));
    });
    id = std::exchange(*slot, 0);
  } else {
    Check(status);
  }
  return AdoptBlock(client, id, (flags & MTIER_FOR_SHARE) != 0);
}

void FreeUnviewed(const Client& client) {
  // Other threads change the list meanwhile.
  for (const Ref& each : std::vector<Ref>(client.blocks.begin(), client.blocks.end())) {
    auto& block = FromPython<Block>(each.get());
    if (!block.viewed) Free(block);
  }
}

void AddBlock(PyObject* module) {
  AddType<Block>(
      module,
      {.methods = {Method<Free>("free"), Method<View>("view"), Method<CheckWhole>("check_whole"),
                   Method<RecordStream>("record_stream")},
       .fields = {{"client", T_OBJECT_EX, offsetof(Block, client), READONLY},
                  {"id", T_ULONG, offsetof(Block, id), READONLY},
                  {"bank_id", T_UINT, offsetof(Block, bank_id), READONLY},
                  {"mapped", T_BOOL, offsetof(Block, mapped), READONLY},
                  {"viewed", T_BOOL, offsetof(Block, viewed), READONLY},
                  {"last", T_OBJECT_EX, offsetof(Block, last), READONLY},
                  {"source", T_OBJECT_EX, offsetof(Block, source)},
                  {"history", T_OBJECT_EX, offsetof(Block, history)},
                  {"__weaklistoffset__", T_PYSSIZET, offsetof(Block, weak_references), READONLY}},
       .properties = {Property<Described<&mtier_block_info::address>>("address"),
                      Property<Described<&mtier_block_info::bytes>>("size"),
                      Property<Described<&mtier_block_info::device>>("device")}});
}

}  // namespace mtier::python
