#include "python_client/native/binding.h"

#include <unistd.h>

#include <algorithm>
#include <map>

namespace mtier::python {
namespace {

// A wait looks for Ctrl-C this often, in seconds.
constexpr double kSlice = 0.1;

const char* ErrorName(mtier_status status, bool names_bank) {
  const std::map<mtier_status, const char*> names = {
      {MTIER_INVALID_ARGUMENT, "MTierInvalidArgumentError"},
      {MTIER_TIMEOUT, "MTierTimeoutError"},
      {MTIER_NOT_FOUND, names_bank ? "UnknownBankError" : "MTierNotFoundError"},
      {MTIER_ALREADY_EXISTS, "MTierAlreadyExistsError"},
      {MTIER_PERMISSION, "MTierPermissionError"},
      {MTIER_OUT_OF_MEMORY, "MTierOutOfMemoryError"},
      {MTIER_UNSUPPORTED, "MTierUnsupportedError"},
      {MTIER_UNAVAILABLE, "MTierServiceUnavailableError"},
      {MTIER_DATA_LOSS, "MTierDataLossError"}};
  return names.contains(status) ? names.at(status) : "MTierError";
}

// Python keeps the pointer for good, and wants an empty entry at the end.
template <typename Entry>
Entry* Table(std::vector<Entry> entries) {
  entries.emplace_back();
  return (new std::vector<Entry>(std::move(entries)))->data();
}

}  // namespace

void RefuseArgument(const char* wanted) {
  PyErr_Format(PyExc_TypeError, "mtier's native module takes %s here", wanted);
  throw PythonError();
}

void Append(const Ref& list, const Ref& item) {
  if (PyList_Append(list.get(), item.get()) != 0) throw PythonError();
}

PyObject* FindDescriptor(const Ref& object, const char* name) {
  const Ref classes = Ref::Own(PyObject_GetAttrString(TypeOf(object), "__mro__"));
  const Ref root = Ref::Own(PySequence_GetItem(classes.get(), -2));  // the last is `object`
  return Ref::Own(PyObject_GetAttrString(root.get(), name)).release();
}

Ref Import(const char* module, const char* name) {
  return Ref::Own(PyObject_GetAttrString(Ref::Own(PyImport_ImportModule(module)).get(), name));
}

void Raise(bool names_bank) try {
  try {
    throw;
  } catch (const Error& error) {
    const Ref kind = Import("mtier.errors", ErrorName(error.status(), names_bank));
    PyErr_SetObject(kind.get(), ToPython(error.what()).get());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  }
} catch (const PythonError&) {
  return;
} catch (const std::exception& error) {
  PyErr_SetString(PyExc_RuntimeError, error.what());
}

void AddFunctions(PyObject* module, std::vector<PyMethodDef> functions) {
  if (PyModule_AddFunctions(module, Table(std::move(functions))) != 0) throw PythonError();
}

PyTypeObject* AddType(PyObject* module, const char* name, int size, destructor destroy,
                      TypeMembers members) {
  PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                         {Py_tp_methods, Table(std::move(members.methods))},
                         {Py_tp_members, Table(std::move(members.fields))},
                         {Py_tp_getset, Table(std::move(members.properties))},
                         {}};
  PyType_Spec spec = {name, size, 0, Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  auto* type = reinterpret_cast<PyTypeObject*>(Ref::Own(PyType_FromSpec(&spec)).release());
  if (PyModule_AddType(module, type) != 0) throw PythonError();
  return type;
}

GilReleased::~GilReleased() {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    // Python is exiting, and is unwinding this daemon thread. Going on would abort the process.
    while (true) pause();
  }
}

bool Await(double deadline, const std::function<bool(std::chrono::microseconds)>& wait) {
  using Seconds = std::chrono::duration<double>;
  while (true) {
    const double left =
        deadline - Seconds(std::chrono::steady_clock::now().time_since_epoch()).count();
    const Seconds slice(std::clamp(left, 0.0, kSlice));
    if (const GilReleased released; wait(std::chrono::ceil<std::chrono::microseconds>(slice))) {
      return true;
    }
    if (left <= kSlice) return false;
    if (PyErr_CheckSignals() != 0) throw PythonError();
  }
}

}  // namespace mtier::python
