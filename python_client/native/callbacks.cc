#include "python_client/native/callbacks.h"

namespace mtier::python {
namespace {

int CallAndDrop(void* function) {
  const Ref owned = Ref::Own(static_cast<PyObject*>(function));
  PyObject* result = PyObject_CallNoArgs(owned.get());
  Py_XDECREF(result);
  return result != nullptr ? 0 : -1;
}

void CallOnMainThread(PyObject* function) {
  if (Py_AddPendingCall(CallAndDrop, function) == 0) Py_INCREF(function);
}

int RaiseAndDrop(void* exception) {
  const Ref owned = Ref::Own(static_cast<PyObject*>(exception));
  PyErr_SetObject(TypeOf(owned), owned.get());
  return -1;
}

// Takes the exception that has been set.
Ref TakeException() {
  PyObject* raised[3];
  PyErr_Fetch(&raised[0], &raised[1], &raised[2]);
  PyErr_NormalizeException(&raised[0], &raised[1], &raised[2]);
  Py_XDECREF(raised[0]);
  Py_XDECREF(raised[2]);
  return Ref::Own(raised[1]);
}

// Python drops what a weak reference's callback raises, even Ctrl-C.
PyObject* RunFinalizer(PyObject* function, PyObject* reference) {
  const Ref owned = Ref::Own(reference);
  if (!Py_IsInitialized()) return Ref().release();
  PyObject* result = PyObject_CallNoArgs(function);
  if (result != nullptr || PyErr_ExceptionMatches(PyExc_Exception)) return result;
  Ref interrupt = TakeException();
  result = PyObject_CallNoArgs(function);
  if (Py_AddPendingCall(RaiseAndDrop, interrupt.get()) == 0) interrupt.release();
  return result;
}

void Finalize(PyObject* object, PyObject* function) {
  static PyMethodDef run = {"run_finalizer", RunFinalizer, METH_O};
  const Ref callback = Ref::Own(PyCFunction_New(&run, function));
  Ref::Own(PyWeakref_NewRef(object, callback.get())).release();  // its callback owns it
}

}  // namespace

void AddCallbacks(PyObject* module) {
  AddFunctions(module,
               {Function<CallOnMainThread>("call_on_main_thread"), Function<Finalize>("finalize")});
}

}  // namespace mtier::python
