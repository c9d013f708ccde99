// Calling C++ from Python through the limited API, which one build can use with every Python from
// 3.10 on. The binding libraries need 3.12 for that.
//
// Everything in this directory runs with the GIL, unless its comment says otherwise.
#pragma once

#include <Python.h>
#include <pthread.h>
#include <structmember.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <future>
#include <limits>
#include <thread>
#include <tuple>
#include <type_traits>

#include "mtier/mtier.hpp"

namespace mtier::python {

using detail::Check;

/// Python's own exception has been set.
struct PythonError : std::exception {};

/// An owning reference, to None by default.
class Ref {
 public:
  Ref() : Ref(Py_None) {}
  explicit Ref(PyObject* borrowed) : object_(borrowed) { Py_XINCREF(object_); }
  Ref(const Ref& other) : Ref(other.object_) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  [[gnu::always_inline]] ~Ref() { Py_XDECREF(object_); }

  /// For the result of a Python call that gives a new reference. Throws if that has failed.
  static Ref Own(PyObject* result) {
    if (result == nullptr) throw PythonError();
    Ref ref(nullptr);
    ref.object_ = result;
    return ref;
  }

  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_;
};

inline PyObject* TypeOf(const Ref& object) {
  return reinterpret_cast<PyObject*>(Py_TYPE(object.get()));
}

[[noreturn]] void RefuseArgument(const char* wanted);

void Append(const Ref& list, const Ref& item);

template <typename T, template <typename...> typename Template>
inline constexpr bool kIsA = false;
template <template <typename...> typename Template, typename... Parts>
inline constexpr bool kIsA<Template<Parts...>, Template> = true;

/// Text is bytes, a bank is bytes or None, a stream is (handle, GPU), and a vector is a list.
template <typename T>
decltype(auto) FromPython(PyObject* object) {
  const auto checked = [](auto value) {
    if (value == decltype(value)(-1) && PyErr_Occurred()) throw PythonError();
    return static_cast<T>(value);
  };
  if constexpr (std::is_same_v<T, PyObject*>) {
    return object;
  } else if constexpr (std::is_same_v<T, Ref>) {
    return Ref(object);
  } else if constexpr (std::is_same_v<T, bool>) {
    return object != Py_False && (object == Py_True || checked(PyObject_IsTrue(object)));
  } else if constexpr (std::is_same_v<T, double>) {
    return checked(PyFloat_AsDouble(object));
  } else if constexpr (std::is_unsigned_v<T>) {
    return checked(PyLong_AsUnsignedLong(object));
  } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
    return checked(PyLong_AsLong(object));
  } else if constexpr (std::is_same_v<T, void*>) {
    return reinterpret_cast<void*>(FromPython<uintptr_t>(object));
  } else if constexpr (std::is_same_v<T, std::string>) {
    if (!PyBytes_Check(object)) RefuseArgument("bytes");
    return std::string(PyBytes_AsString(object), PyBytes_Size(object));
  } else if constexpr (std::is_same_v<T, BankRef>) {
    return object == Py_None ? BankRef() : BankRef(FromPython<std::string>(object));
  } else if constexpr (std::is_same_v<T, mtier_stream>) {
    const auto [handle, device] = FromPython<std::tuple<void*, int32_t>>(object);
    return mtier_stream{handle, device};
  } else if constexpr (kIsA<T, std::tuple>) {
    if (PyTuple_Size(object) != std::tuple_size_v<T>) RefuseArgument("a tuple of another length");
    return [object]<size_t... kPlace>(std::index_sequence<kPlace...>) {
      return T{FromPython<std::decay_t<std::tuple_element_t<kPlace, T>>>(
          PyTuple_GetItem(object, kPlace))...};
    }
    (std::make_index_sequence<std::tuple_size_v<T>>());
  } else if constexpr (kIsA<T, std::vector>) {
    if (!PyList_Check(object)) RefuseArgument("a list");
    T items;
    const Py_ssize_t count = PyList_Size(object);
    items.reserve(count);
    for (Py_ssize_t place = 0; place < count; ++place) {
      items.push_back(FromPython<typename T::value_type>(PyList_GetItem(object, place)));
    }
    return items;
  } else {
    if (Py_TYPE(object) != T::type) RefuseArgument(T::kName);
    return static_cast<T&>(*object);
  }
}

/// Text becomes str, an empty optional None, and a vector a list.
template <typename T>
Ref ToPython(const T& value) {
  if constexpr (std::is_same_v<T, Ref>) {
    return value;
  } else if constexpr (std::is_same_v<T, bool>) {
    return Ref(value ? Py_True : Py_False);
  } else if constexpr (std::is_same_v<T, double>) {
    return Ref::Own(PyFloat_FromDouble(value));
  } else if constexpr (std::is_unsigned_v<T>) {
    return Ref::Own(PyLong_FromUnsignedLong(value));
  } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
    return Ref::Own(PyLong_FromLong(value));
  } else if constexpr (std::is_same_v<T, void*>) {
    return Ref::Own(PyLong_FromVoidPtr(value));
  } else if constexpr (std::is_convertible_v<T, std::string_view>) {
    const std::string_view text = value;
    return Ref::Own(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
  } else if constexpr (std::is_same_v<T, mtier_stream>) {
    return ToPython(std::tuple(value.handle, value.device));
  } else if constexpr (kIsA<T, std::optional>) {
    return value ? ToPython(*value) : Ref();
  } else if constexpr (kIsA<T, std::tuple>) {
    const auto pack = [](const auto&... item) {
      return Ref::Own(PyTuple_Pack(sizeof...(item), ToPython(item).get()...));
    };
    return std::apply(pack, value);
  } else {
    Ref list = Ref::Own(PyList_New(0));
    for (const auto& item : value) Append(list, ToPython(item));
    return list;
  }
}

template <typename... Arguments>
Ref Call(const Ref& function, const Arguments&... arguments) {
  return Ref::Own(PyObject_CallFunctionObjArgs(function.get(), ToPython(arguments).get()..., NULL));
}

/// A string literal as a template's argument.
template <size_t kSize>
struct Name {
  constexpr Name(const char (&given)[kSize]) { std::copy_n(given, kSize, text); }
  char text[kSize] = {};
};

/// Looks in the class at the root of the object's hierarchy.
PyObject* FindDescriptor(const Ref& object, const char* name);

/// It looks only once, since a small round trip asks dozens of times. So all objects that are asked
/// for one name must have the same root class.
template <Name kName>
PyObject* Descriptor(const Ref& object) {
  static PyObject* const found = FindDescriptor(object, kName.text);
  return found;
}

/// A property or slot.
template <Name kName, typename T = Ref>
T Get(const Ref& object) {
  static const auto get = reinterpret_cast<descrgetfunc>(
      PyType_GetSlot(Py_TYPE(Descriptor<kName>(object)), Py_tp_descr_get));
  return FromPython<T>(Ref::Own(get(Descriptor<kName>(object), object.get(), nullptr)).get());
}

template <Name kName>
void Set(const Ref& object, const auto& value) {
  static const auto set = reinterpret_cast<descrsetfunc>(
      PyType_GetSlot(Py_TYPE(Descriptor<kName>(object)), Py_tp_descr_set));
  if (set(Descriptor<kName>(object), object.get(), ToPython(value).get()) != 0) throw PythonError();
}

/// The result of a method that takes no arguments.
template <Name kName, typename T = Ref>
T CallMethod(const Ref& object) {
  return FromPython<T>(Call(Ref(Descriptor<kName>(object)), object).get());
}

/// A name in a module, which this imports.
Ref Import(const char* module, const char* name);

/// Sets Python's exception for the one that is being handled.
void Raise(bool names_bank);

template <auto kFunction, bool kTakesSelf, typename Result, typename... Parameters>
PyObject* Invoke(Result (*)(Parameters...), PyObject* self, PyObject* const* given,
                 Py_ssize_t count) {
  try {
    if (count + kTakesSelf != sizeof...(Parameters)) RefuseArgument("another number of arguments");
    const auto call = [&]<size_t... kPlace>(std::index_sequence<kPlace...>) {
      return kFunction(FromPython<std::decay_t<Parameters>>(
          kTakesSelf && kPlace == 0 ? self : given[kPlace - kTakesSelf])...);
    };
    if constexpr (std::is_void_v<Result>) {
      call(std::index_sequence_for<Parameters...>());
      return Ref().release();
    } else {
      return ToPython(call(std::index_sequence_for<Parameters...>())).release();
    }
  } catch (const std::exception&) {
    Raise((std::is_same_v<std::decay_t<Parameters>, BankRef> || ...));
    return nullptr;
  }
}

/// Python passes its arguments by position. An mtier::Error is raised as the MTierError of its
/// status, and in a function that takes a BankRef, MTIER_NOT_FOUND is UnknownBankError.
template <auto kFunction, bool kTakesSelf = false>
PyMethodDef Function(const char* name) {
  const auto call = +[](PyObject* self, PyObject* const* given, Py_ssize_t count) {
    return Invoke<kFunction, kTakesSelf>(kFunction, self, given, count);
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)), METH_FASTCALL};
}

/// The same, for a function whose first parameter is the object.
template <auto kFunction>
PyMethodDef Method(const char* name) {
  return Function<kFunction, true>(name);
}

template <auto kFunction>
PyGetSetDef Property(const char* name) {
  return {name,
          [](PyObject* self, void*) { return Invoke<kFunction, true>(kFunction, self, {}, 0); }};
}

void AddFunctions(PyObject* module, std::vector<PyMethodDef> functions);

struct TypeMembers {
  std::vector<PyMethodDef> methods;
  std::vector<PyMemberDef> fields;
  std::vector<PyGetSetDef> properties;
};

PyTypeObject* AddType(PyObject* module, const char* name, int size, destructor destroy,
                      TypeMembers members);

/// T derives from PyObject. The collector does not see it, so it must be in no lasting cycle.
template <typename T>
void AddType(PyObject* module, TypeMembers members) {
  const destructor destroy = [](PyObject* object) {
    delete static_cast<T*>(object);
    Py_DECREF(T::type);
  };
  T::type = AddType(module, T::kName, sizeof(T), destroy, std::move(members));
}

template <typename T, typename... Arguments>
Ref New(Arguments&&... arguments) {
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): Python owns it
  return Ref::Own(PyObject_Init(new T(std::forward<Arguments>(arguments)...), T::type));
}

/// Other Python threads run while this lives.
class GilReleased {
 public:
  GilReleased() = default;
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;
  ~GilReleased();

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

inline constexpr double kNever = std::numeric_limits<double>::infinity();

/// Calls `wait`, without the GIL, until it returns true. False if `deadline`, by time.monotonic(),
/// comes first. Ctrl-C ends it with PythonError.
bool Await(double deadline, const std::function<bool(std::chrono::microseconds)>& wait);

/// Runs `work` without the GIL, on a thread of its own, so that Ctrl-C can end the wait for it.
/// It then runs on alone, so it must own all that it uses, and nothing of Python's.
template <typename Work>
auto Interruptibly(Work work) {
  const auto task = std::make_shared<std::packaged_task<decltype(work())()>>(std::move(work));
  auto result = task->get_future();
  try {
    std::thread([task] {
      pthread_setname_np(pthread_self(), "mtier-call");
      (*task)();
    }).detach();
  } catch (const std::system_error&) {  // the process has no thread to spare
    const GilReleased released;
    (*task)();
  }
  Await(kNever, [&](auto slice) { return result.wait_for(slice) == std::future_status::ready; });
  return result.get();
}

}  // namespace mtier::python
