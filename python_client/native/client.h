#pragma once

#include <list>

#include "python_client/native/binding.h"

namespace mtier::python {

struct Block;

/// A connection to one daemon. Its blocks keep it alive.
struct Client : PyObject {
  static constexpr const char* kName = "mtier._native.Client";
  static inline PyTypeObject* type = nullptr;

  explicit Client(std::shared_ptr<mtier::Client> own) : connection(std::move(own)) {}
  ~Client() {
    const GilReleased released;  // disconnecting unpins segments, which waits for the GPU
    connection.reset();
  }
  mtier_client* get() const { return connection->get(); }

  /// Work that is run by Interruptibly takes a copy.
  std::shared_ptr<mtier::Client> connection;
  /// The live ones, but for shares.
  std::list<Block*> blocks;
  /// Frees that must follow a stream which was being captured, to be tried again.
  std::vector<std::pair<mtier_block, std::vector<mtier_stream>>> refused_frees;
  /// These are Python's. The stub says what they mean.
  Ref boot_id, earlier;
  bool holds_shares = false;
};

/// Calls a method of the connection that may wait for the daemon.
template <auto kMethod, typename... Arguments>
auto Ask(const Client& client, const Arguments&... arguments) {
  return Interruptibly(
      [=, connection = client.connection] { return ((*connection).*kMethod)(arguments...); });
}

void AddClient(PyObject* module);
void AddBanks(PyObject* module);
void AddShares(PyObject* module);
void AddKernels(PyObject* module);

}  // namespace mtier::python
