// Calling Python functions later, where an interrupt in them still reaches the program.
#pragma once

#include "python_client/native/binding.h"

namespace mtier::python {

void AddCallbacks(PyObject* module);

}  // namespace mtier::python
