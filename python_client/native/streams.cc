#include "python_client/native/streams.h"

#include <pthread.h>

namespace mtier::python {
namespace {

// 0 until PyTorch has started CUDA, and in a child that was forked after that.
int gpu_count = 0;
// Built-in functions of PyTorch's, which take a GPU's number.
PyObject* has_context = nullptr;
PyObject* current_stream = nullptr;

void UseGpus(int count, PyObject* context_test, PyObject* stream_getter) {
  gpu_count = count;
  has_context = Ref(context_test).release();
  current_stream = Ref(stream_getter).release();
}

}  // namespace

std::vector<mtier_stream> CurrentStreams() {
  PyObject* raised[3];
  PyErr_Fetch(&raised[0], &raised[1], &raised[2]);
  std::vector<mtier_stream> streams;
  for (int gpu = 0; gpu < gpu_count; ++gpu) {
    try {
      if (Call(Ref(has_context), gpu).get() != Py_True) continue;
      streams.push_back({FromPython<void*>(Call(Ref(current_stream), gpu).get()), gpu});
    } catch (const PythonError&) {
      PyErr_Clear();  // a GPU that has failed runs nothing more
    }
  }
  PyErr_Restore(raised[0], raised[1], raised[2]);
  return streams;
}

bool UsesGpus() { return gpu_count > 0; }

void AddStreams(PyObject* module) {
  pthread_atfork(nullptr, nullptr, [] { gpu_count = 0; });
  AddFunctions(module,
               {Function<UseGpus>("use_gpus"), Function<CurrentStreams>("current_streams")});
}

}  // namespace mtier::python
