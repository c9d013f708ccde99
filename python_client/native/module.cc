// The Python module over libmtier. It knows nothing of PyTorch; mtier/_native.pyi describes it.
#include "python_client/native/block.h"
#include "python_client/native/callbacks.h"
#include "python_client/native/client.h"
#include "python_client/native/copy.h"
#include "python_client/native/releaser.h"
#include "python_client/native/streams.h"

PyMODINIT_FUNC PyInit__native() {
  using namespace mtier::python;
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "mtier._native", nullptr, -1};
  try {
    Ref module = Ref::Own(PyModule_Create(&definition));
    for (const auto add : {AddClient, AddBlock, AddCopy, AddStreams, AddTransfer, AddReleaser,
                           AddCallbacks, AddBanks, AddShares, AddKernels})
      add(module.get());
    return module.release();
  } catch (const std::exception&) {
    Raise(/*names_bank=*/false);
    return nullptr;
  }
}
