// GPU memory and launches, on the fake driver, which runs the kernels' own text on the host.
#pragma once

#include <span>
#include <vector>

#include "client/kernels/kernel.h"
#include "client/kernels/launch.h"
#include "common/sizes.h"
#include "tests/fake_cuda/test_support.h"

namespace mtier::kernels::test {

using fake_cuda::test::OnDevice;

inline uint64_t Create(std::string_view source) { return Kernel::Create(source, 0); }

/// Of the current GPU. The test reads and writes it behind every stream's back.
class Memory {
 public:
  explicit Memory(uint64_t bytes) : address_(fake_cuda::test::Allocate(bytes)) {}
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory() {
    fake_cuda_drain();
    EXPECT_OK(cuMemFree(address_));
  }

  CUdeviceptr address() const { return address_; }

  /// `first` and `count` are in elements, for both.
  template <typename T>
  std::span<T> Items(uint64_t first, uint64_t count) const {
    return {static_cast<T*>(fake_cuda_backing(address_)) + first, count};
  }
  template <typename T>
  mtier_operand Operand(mtier_dtype dtype, uint64_t first, uint64_t count) const {
    return {reinterpret_cast<T*>(address_) + first, count, dtype, sizeof(T)};
  }

 private:
  const CUdeviceptr address_;
};

/// Queues it on GPU 0.
inline void Queue(uint64_t kernel, const std::vector<mtier_operand>& outputs,
                  const std::vector<mtier_operand>& inputs, mtier_launch launch = {}) {
  launch.outputs = outputs.data();
  launch.inputs = inputs.data();
  launch.output_count = outputs.size();
  launch.input_count = inputs.size();
  Launch(kernel, launch);
}

}  // namespace mtier::kernels::test
