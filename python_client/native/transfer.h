#pragma once

#include "python_client/native/binding.h"

namespace mtier::python {

/// A transfer that went on after its call, and the memory that must live until it ends.
///
/// libmtier knows only addresses. If a tensor were freed under a copy, PyTorch would hand its
/// memory to the next one.
struct Transfer : PyObject {
  static constexpr const char* kName = "mtier._native.Transfer";
  static inline PyTypeObject* type = nullptr;

  ~Transfer() { mtier_transfer_release(handle); }
  /// If `status` is final, runs the callbacks and lets go of all that it holds.
  void Note(mtier_status status);

  mtier_transfer* handle = nullptr;
  /// Set once Note has done that.
  std::optional<bool> succeeded;
  std::vector<Ref> held;
  std::vector<Ref> callbacks;
};

void AddTransfer(PyObject* module);

}  // namespace mtier::python
