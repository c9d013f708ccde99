// Says what each of mtier's kernels reads and writes, for the race check and the clock. It goes
// after the kernel's text. A probe changes nothing, and may run beside anything.
#pragma once

namespace fake_cuda {

using Declare = void (*)(void* list, const void* address, size_t bytes, bool write);

#if defined(FAKE_CUDA_ELEMENTWISE)
static void Accesses(const void* opaque, Declare declare, void* list) {
  using namespace mtier::device;
  const auto& arguments = *static_cast<const ElementwiseArguments*>(opaque);
  const Signature signature = {UsersKernel::kSignature};
  for (int at = 0; at < kMaxOperands && signature.bytes(at) > 0; ++at) {
    const bool output = at < signature.outputs();
    const auto count = signature.indexed() && !output ? arguments.lengths[at] : arguments.count;
    declare(list, arguments.operands[at], count * signature.bytes(at), output);
  }
  if (arguments.queues != nullptr) declare(list, arguments.queues, sizeof(WorkQueues), true);
  // Only the hooks know whether they write it too.
  declare(list, arguments.sideband.data, arguments.sideband.bytes, false);
}
#elif defined(FAKE_CUDA_SCALED)
static void Accesses(const void* opaque, Declare declare, void* list) {
  using namespace mtier::device;
  const auto& arguments = *static_cast<const ScaledArguments*>(opaque);
  const auto records = (arguments.count + scaled::kInRecord - 1) / scaled::kInRecord;
  declare(list, arguments.values, arguments.count * sizeof(Value), !kEncodes);
  declare(list, arguments.records, arguments.count + records * scaled::kHeaderBytes, kEncodes);
}
#else
static void Accesses(const void*, Declare, void*) {}
#endif

}  // namespace fake_cuda
