#include "python_client/native/client.h"

#include "python_client/native/block.h"

namespace mtier::python {
namespace {

std::string AskBootId(const Client& client) {
  return Interruptibly([connection = client.connection] { return connection->Daemon().boot_id; });
}

uint64_t AskPid(const Client& client) {
  return Interruptibly([connection = client.connection] { return connection->Daemon().pid; });
}

Ref Connect(PyObject* socket) {
  std::optional<std::string> path;
  if (socket != Py_None) path = FromPython<std::string>(socket);
  Ref made = New<Client>(Interruptibly([path] {
    // At exit the kernel frees it all sooner.
    const auto disconnect = [](mtier::Client* client) {
      if (Py_IsInitialized()) delete client;
    };
    return std::shared_ptr<mtier::Client>(path ? new mtier::Client(*path) : new mtier::Client(),
                                          disconnect);
  }));
  auto& client = FromPython<Client>(made.get());
  client.boot_id = ToPython(AskBootId(client));
  return made;
}

void ReportUsage(const Client& client) { mtier_report_usage(client.get()); }

}  // namespace

void AddClient(PyObject* module) {
  AddFunctions(module, {Function<Connect>("connect")});
  AddType<Client>(module,
                  {.methods = {Method<Allocate>("allocate"), Method<FreeUnviewed>("free_unviewed"),
                               Method<AskBootId>("ask_boot_id"), Method<AskPid>("ask_pid"),
                               Method<ReportUsage>("report_usage")},
                   .fields = {{"boot_id", T_OBJECT_EX, offsetof(Client, boot_id), READONLY},
                              {"earlier", T_OBJECT_EX, offsetof(Client, earlier)},
                              {"holds_shares", T_BOOL, offsetof(Client, holds_shares)}}});
}

}  // namespace mtier::python
