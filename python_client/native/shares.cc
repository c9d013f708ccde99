// Publishing, attaching and listing shares.
#include <span>

#include "python_client/native/block.h"

namespace mtier::python {
namespace {

using Lengths = std::vector<uint64_t>;
using TensorFields = std::tuple<std::string, std::string, uint64_t, Lengths, uint64_t, Lengths>;
using MetadataItem = std::tuple<std::string, std::string>;

std::vector<Ref> ListShares(const Client& client) {
  std::vector<Ref> shares;
  for (const ShareInfo& s : Ask<&mtier::Client::Shares>(client)) {
    shares.push_back(ToPython(std::tuple(s.name, s.bank, s.bank_id, s.size_bytes, s.uid, s.readers,
                                         s.is_public, s.keep, s.version)));
  }
  return shares;
}

bool HasShare(const Client& client, const std::string& name) {
  return Ask<&mtier::Client::FindShare>(client, name).has_value();
}

std::optional<int> FindShareBank(const Client& client, const std::string& name) {
  const BankRef bank = Ask<&mtier::Client::FindShareBank>(client, name);
  return bank.c_str() == nullptr ? std::nullopt : std::optional(std::stoi(bank.c_str()));
}

uint64_t PublishBlock(Block& block, const std::string& name,
                      const std::vector<TensorFields>& tensors,
                      const std::vector<MetadataItem>& metadata, bool replace, bool is_public,
                      bool keep) {
  Manifest manifest;
  for (const auto& [key, dtype, item_bytes, shape, offset, strides] : tensors) {
    manifest.tensors.push_back({key, dtype, item_bytes, shape, offset, strides});
  }
  for (const auto& [key, value] : metadata) manifest.metadata[key] = value;
  // The work takes the block, or after Ctrl-C the caller would free it under mtier_publish.
  auto slot = NewBlockSlot(block.owner());
  *slot = block.id;
  block.freed = true;
  return Interruptibly([=, connection = block.owner().connection, slot = std::move(slot),
                        manifest = std::move(manifest)]() mutable {
    const auto id = std::move(slot);  // so that a refused block is freed before the caller hears
    return detail::Publish(connection->get(), name, *id, manifest, {replace, is_public, keep});
  });
}

Ref AsTuple(std::span<const uint64_t> lengths) {
  return Ref::Own(PyList_AsTuple(ToPython(lengths).get()));
}

auto AttachShare(Client& client, const std::string& name, int32_t device, uint64_t wait_ms,
                 uint64_t newer_than) {
  const auto slot = NewBlockSlot(client);
  const auto share = Interruptibly([=, connection = client.connection] {
    const mtier_attach_options options = {sizeof options, 0, wait_ms, device, 0, newer_than};
    const mtier_share* found = nullptr;
    Check(mtier_attach(connection->get(), name.c_str(), &options, &found));
    *slot = found->block;
    return std::shared_ptr<const mtier_share>(found, mtier_share_release);
  });
  Ref block = AdoptBlock(client, std::exchange(*slot, 0), /*is_share=*/true);
  const mtier_manifest& manifest = *share->manifest;
  std::vector<Ref> tensors;
  for (const mtier_tensor* t : std::span(manifest.tensors, manifest.tensor_count)) {
    tensors.push_back(
        ToPython(std::tuple(t->name, t->dtype, t->item_bytes, AsTuple({t->shape, t->rank}),
                            t->offset, AsTuple({t->strides, t->rank}))));
  }
  std::vector<MetadataItem> metadata;
  for (const mtier_metadata& item : std::span(manifest.metadata, manifest.metadata_count)) {
    metadata.emplace_back(std::string(item.key, item.key_length),
                          std::string(item.value, item.value_length));
  }
  return std::tuple(std::move(block), std::move(tensors), std::move(metadata));
}

}  // namespace

void AddShares(PyObject* module) {
  AddFunctions(module, {Function<ListShares>("list_shares"), Function<HasShare>("has_share"),
                        Function<FindShareBank>("find_share_bank"),
                        Function<PublishBlock>("publish"), Function<AttachShare>("attach"),
                        Function<Ask<&mtier::Client::Unpublish, std::string>>("unpublish")});
}

}  // namespace mtier::python
