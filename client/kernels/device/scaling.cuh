// The kernel that writes or reads block-scaled FP8. The text before it says which, in kEncodes, and
// names the wide type as Value. Sixteen threads share a record, one for each byte of its header.
#pragma once

#include "client/kernels/device/hardware.cuh"
#include "client/kernels/device/scaled.cuh"

extern "C" __global__ void __launch_bounds__(mtier::device::kScalingThreads, 1)
    mtier_kernel(const mtier::device::ScaledArguments arguments) {
  using namespace mtier::device;
  using namespace mtier::device::scaled;
  const int64_t slots = (arguments.count + kInRecord - 1) / kInRecord * kHeaderBytes;
  for (int64_t slot = ThreadInGrid(); slot < slots; slot += ThreadsInGrid()) {
    const int group = static_cast<int>(slot % kHeaderBytes);
    const int64_t first = slot / kHeaderBytes * kInRecord + group * kGroup;
    const int64_t left = group < kGroupsInRecord ? arguments.count - first : 0;
    const int count = static_cast<int>(Least<int64_t>(Most<int64_t>(left, 0), kGroup));
    uint8_t* const record = arguments.records + slot / kHeaderBytes * kRecordBytes;
    uint8_t* const stored = record + kHeaderBytes + group * kGroup;
    Value* const own = static_cast<Value*>(arguments.values) + first;
    Value values[kGroup];
    uint8_t codes[kGroup];
    if (count == 0) {
      if (kEncodes) record[group] = kLeastScale;
    } else if (kEncodes) {
      LoadSome(values, own, count);
      record[group] = Encode(values, codes);
      StoreSome(codes, stored, count);
    } else {
      const uint8_t scale = record[group];
      LoadSome(codes, stored, count);
      Decode(scale, codes, values);
      StoreSome(values, own, count);
    }
  }
}
