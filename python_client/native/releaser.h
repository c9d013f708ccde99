// Keeps each transfer, and so its tensors, until it ends, whether or not the program looks again.
//
// libmtier tells of the end on a thread that must not wait for the GIL. So a thread of this
// module's takes the GIL, and lets go of those transfers that nobody else has seen end.
#pragma once

#include "python_client/native/transfer.h"

namespace mtier::python {

void KeepUntilEnded(Transfer& transfer);
/// The caller has a reference of its own.
void StopKeeping(Transfer& transfer);

void AddReleaser(PyObject* module);

}  // namespace mtier::python
