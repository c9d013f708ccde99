#include "python_client/native/copy.h"

#include <map>

#include "python_client/native/block.h"

namespace mtier::python {
namespace {

struct Element {
  uint64_t bytes = 0;  // 0 if it is quantized
  bool is_complex = false;
};

const Element& ElementOf(const Copy& copy) {
  static auto* const known = new std::map<PyObject*, Element>;  // a dtype lives for good
  if (const auto found = known->find(copy.dtype.get()); found != known->end()) return found->second;
  const Ref& tensor = copy.tensor;
  const Element element = {
      Get<"is_quantized", bool>(tensor) ? 0 : CallMethod<"element_size", uint64_t>(tensor),
      CallMethod<"is_complex", bool>(tensor)};
  return (*known)[copy.dtype.get()] = element;
}

Ref NewCopy(const Ref& given, const Ref& tensor) {
  Ref made = New<Copy>();
  auto& copy = FromPython<Copy>(made.get());
  copy.given = given;
  copy.tensor = tensor;
  copy.address = CallMethod<"data_ptr", void*>(tensor);
  copy.shape = Get<"shape">(tensor);
  copy.strides = CallMethod<"stride">(tensor);
  copy.dtype = Get<"dtype">(tensor);
  const auto [bytes, is_complex] = ElementOf(copy);
  uint64_t count = 1;
  for (Py_ssize_t place = PyTuple_Size(copy.shape.get()); place-- > 0;) {
    const auto length = FromPython<uint64_t>(PyTuple_GetItem(copy.shape.get(), place));
    const auto stride = FromPython<uint64_t>(PyTuple_GetItem(copy.strides.get(), place));
    copy.is_plain &= length == 1 || stride == count;
    count *= length;
  }
  copy.size = count * bytes;
  copy.is_plain &=
      !CallMethod<"is_neg", bool>(tensor) && !(is_complex && CallMethod<"is_conj", bool>(tensor));
  const bool on_cpu = Get<"is_cpu", bool>(tensor);
  if (!on_cpu) copy.device = CallMethod<"get_device", int32_t>(tensor);
  const auto with_no_storage = CallMethod<"storage_offset", uintptr_t>(tensor) * bytes;
  if (bytes == 0 || !(on_cpu || Get<"is_cuda", bool>(tensor)) ||
      (count > 0 && reinterpret_cast<uintptr_t>(copy.address) == with_no_storage)) {
    throw Error(MTIER_INVALID_ARGUMENT, "the tensor has no bytes to move");
  }
  return made;
}

Ref DescribeTensor(const Ref& given, PyObject* plain_types, PyObject* make_plain) {
  try {
    if (PySet_Contains(plain_types, TypeOf(given)) == 1) return NewCopy(given, given);
  } catch (const std::exception&) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_RuntimeError)) throw;
    PyErr_Clear();  // `make_plain` says why it cannot be moved
  }
  return NewCopy(given, Call(Ref(make_plain), given));
}

Ref NewStored(const Ref& kind, Block& block, const Ref& shape, const Ref& strides, const Ref& dtype,
              const Ref& stored_dtype, int32_t device, PyObject* offset) {
  Ref stored = Call(kind);
  Set<"_block">(stored, Ref(&block));
  Set<"_bank_id">(stored, block.bank_id);
  Set<"_shape">(stored, shape);
  Set<"_strides">(stored, strides);
  Set<"_dtype">(stored, dtype);
  Set<"_stored_dtype">(stored, stored_dtype);
  Set<"_device">(stored, device);
  Set<"_is_part">(stored, offset != Py_None);
  Set<"_offset">(stored, offset != Py_None ? FromPython<uint64_t>(offset) : 0);
  return stored;
}

bool Equal(const Ref& one, const Ref& other) {
  const int result = PyObject_RichCompareBool(one.get(), other.get(), Py_EQ);
  if (result < 0) throw PythonError();
  return result == 1;
}

bool SetOtherEnd(Copy& copy, const Ref& stored, Block& block, uint64_t offset, bool same_bytes) {
  copy.stored = stored;
  copy.block = Ref(&block);
  copy.span = {block.id, offset, copy.address, copy.size};
  if (same_bytes) copy.used = copy.tensor;
  return same_bytes;
}

bool Pair(Copy& copy, const Ref& stored, Block& block) {
  const bool same_bytes =
      copy.is_plain && !block.viewed && copy.dtype.get() == Get<"_dtype">(stored).get() &&
      copy.dtype.get() == Get<"_stored_dtype">(stored).get() &&
      Equal(copy.shape, Get<"_shape">(stored)) && Equal(copy.strides, Get<"_strides">(stored));
  return SetOtherEnd(copy, stored, block, Get<"_offset", uint64_t>(stored), same_bytes);
}

bool AllocateFor(Copy& copy, Client& client, const BankRef& bank, PyObject* form, const Ref& kind) {
  using Form = std::tuple<Ref, Ref, uint64_t>;
  const auto [strides, stored_dtype, size] =
      form == Py_None ? Form(copy.strides, copy.dtype, copy.size) : FromPython<Form>(form);
  const Ref made = Allocate(client, bank, size, copy.device, 0);
  auto& block = FromPython<Block>(made.get());
  // A helper's CUDA tensor may give its values in host memory.
  const int32_t device = copy.given.get() == copy.tensor.get()
                             ? copy.device
                             : CallMethod<"get_device", int32_t>(copy.given);
  const Ref stored =
      NewStored(kind, block, copy.shape, strides, copy.dtype, stored_dtype, device, Py_None);
  return SetOtherEnd(copy, stored, block, 0,
                     copy.is_plain && stored_dtype.get() == copy.dtype.get());
}

void Use(Copy& copy, const Ref& tensor, uint64_t length, Copy::Repeats repeats,
         std::tuple<uint32_t, uint32_t> cast) {
  copy.used = tensor;
  copy.span.pointer = CallMethod<"data_ptr", void*>(tensor);
  copy.span.length = length;
  copy.repeats = std::move(repeats);
  copy.cast = cast;
}

bool Casts(const Copy& copy) { return std::get<0>(copy.cast) != MTIER_OPAQUE; }

}  // namespace

void AddCopy(PyObject* module) {
  AddFunctions(module, {Function<DescribeTensor>("describe"), Function<NewStored>("new_stored")});
  AddType<Copy>(module, {.methods = {Method<Pair>("pair"), Method<AllocateFor>("allocate"),
                                     Method<Use>("use")},
                         .fields = {{"given", T_OBJECT_EX, offsetof(Copy, given), READONLY},
                                    {"tensor", T_OBJECT_EX, offsetof(Copy, tensor)},
                                    {"shape", T_OBJECT_EX, offsetof(Copy, shape), READONLY},
                                    {"strides", T_OBJECT_EX, offsetof(Copy, strides), READONLY},
                                    {"dtype", T_OBJECT_EX, offsetof(Copy, dtype), READONLY},
                                    {"size", T_ULONG, offsetof(Copy, size), READONLY},
                                    {"device", T_INT, offsetof(Copy, device), READONLY},
                                    {"is_plain", T_BOOL, offsetof(Copy, is_plain), READONLY},
                                    {"stored", T_OBJECT_EX, offsetof(Copy, stored), READONLY},
                                    {"block", T_OBJECT_EX, offsetof(Copy, block), READONLY},
                                    {"used", T_OBJECT_EX, offsetof(Copy, used)},
                                    {"pending", T_OBJECT_EX, offsetof(Copy, pending)},
                                    {"after", T_OBJECT_EX, offsetof(Copy, after)},
                                    {"copied_bytes", T_ULONG, offsetof(Copy, copied_bytes)},
                                    {"is_blocking", T_BOOL, offsetof(Copy, is_blocking)},
                                    {"is_watched", T_BOOL, offsetof(Copy, is_watched)}},
                         .properties = {Property<Casts>("casts")}});
}

}  // namespace mtier::python
