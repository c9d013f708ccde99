#pragma once

#include "python_client/native/binding.h"

namespace mtier::python {

/// PyTorch's current stream on each GPU that this process uses. It runs no Python code, and keeps
/// any exception that is being raised, so a destructor may call it.
std::vector<mtier_stream> CurrentStreams();

/// Whether PyTorch has started CUDA in this process.
bool UsesGpus();

void AddStreams(PyObject* module);

}  // namespace mtier::python
