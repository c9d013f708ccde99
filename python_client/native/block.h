#pragma once

#include "python_client/native/client.h"

namespace mtier::python {

/// A block of libmtier's. Dropping it frees it, which runs no Python code and asks no daemon.
struct Block : PyObject {
  static constexpr const char* kName = "mtier._native.Block";
  static inline PyTypeObject* type = nullptr;

  Block(Client& owner, mtier_block own_id) : client(&owner), id(own_id) {}
  ~Block();
  Client& owner() const { return static_cast<Client&>(*client.get()); }

  Ref client;
  mtier_block id;
  bool freed = false;
  /// Its place in its client's `blocks`.
  std::optional<std::list<Block*>::iterator> listed;
  /// Those whose kernels may use a view of it.
  std::vector<mtier_stream> streams;
  PyObject* weak_references = nullptr;
  /// The stub says what these mean.
  uint32_t bank_id = 0;
  bool mapped = false;
  bool viewed = false;
  Ref last, source, history;
};

/// Where work that is run by Interruptibly puts a block's id. If the caller is interrupted, and so
/// never takes the id out, the block is freed.
std::shared_ptr<mtier_block> NewBlockSlot(const Client& client);

/// A Block that owns `id`. FreeUnviewed passes over a share.
Ref AdoptBlock(Client& client, mtier_block id, bool is_share);

Ref Allocate(Client& client, const BankRef& bank, uint64_t bytes, int32_t device, uint32_t flags);
void FreeUnviewed(const Client& client);

void AddBlock(PyObject* module);

}  // namespace mtier::python
