#pragma once

#include "python_client/native/binding.h"

namespace mtier::python {

/// One copy between a tensor of the program's and a stored one. The stub describes its fields.
///
/// It reads the tensor's attributes by name. In Python that took a third of a small round trip.
struct Copy : PyObject {
  static constexpr const char* kName = "mtier._native.Copy";
  static inline PyTypeObject* type = nullptr;
  using Repeats = std::vector<std::tuple<uint64_t, uint64_t>>;

  Ref given, tensor, shape, strides, dtype;
  void* address = nullptr;
  uint64_t size = 0;
  int32_t device = MTIER_HOST;
  bool is_plain = true;

  Ref stored, block, used;
  mtier_span span = {};
  Repeats repeats;
  std::tuple<uint32_t, uint32_t> cast;

  Ref pending, after;
  uint64_t copied_bytes = 0;
  bool is_blocking = true;
  bool is_watched = false;
};

void AddCopy(PyObject* module);

}  // namespace mtier::python
