// One call of a CUDA operator, carried out by queueing its CPU kernel on the current stream.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

#include <memory>
#include <string>

#include "tests/sim_gpu/tensors.h"

namespace sim_gpu {

using torch::jit::Stack;

/// Whatever thread this is, and in whatever mode: bare kernels, with no autograd or autocast.
struct BareKernels {
  c10::InferenceMode inference;
  c10::impl::ForceDispatchKeyGuard keys{c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                                        c10::autograd_dispatch_keyset | c10::default_excluded_set};
};

inline bool ShapesOnly() {
  static const bool set = c10::utils::check_env("FAKE_CUDA_SHAPES_ONLY") == true;
  return set;
}

/// It runs on whichever thread waits for it, so it must not take the GIL.
struct QueuedKernel {
  static void Run(void* opaque) {
    if (ShapesOnly()) return;
    auto& kernel = *static_cast<QueuedKernel*>(opaque);
    try {
      const BareKernels bare;
      at::internal::lazy_init_num_threads();  // or sums would depend on the thread
      kernel.op.callBoxed(kernel.stack);
      auto result = kernel.results.begin();
      for (const size_t index : kernel.new_returns) {
        for (const Tensor& tensor : TensorsIn(kernel.stack[index])) (result++)->copy_(tensor);
      }
    } catch (const std::exception& error) {  // on a GPU, a device-side assert
      const std::string cause = error.what();
      const std::string line = cause.substr(0, cause.find('\n'));
      fake_cuda_report((kernel.op.schema().name() + " failed: " + line).c_str());
    }
  }

  c10::OperatorHandle op;
  Stack stack;
  std::vector<size_t> new_returns;
  std::vector<Tensor> results;
};

class Launch {
 public:
  /// Takes the arguments off `stack`.
  Launch(const c10::OperatorHandle& op, Stack& stack)
      : op_(op),
        name_(op.schema().name()),
        formal_(op.schema().arguments()),
        arguments_(torch::jit::pop(stack, formal_.size())),
        inputs_(TensorsIn(arguments_)),
        guard_(FindDevice()),
        stream_(c10::cuda::getCurrentCUDAStream()) {
    C10_CUDA_CHECK(cudaSetDevice(stream_.device_index()));  // a new thread has no context yet
  }

  /// Puts the results on `stack`.
  void Queue(Stack& stack) {
    DrawSeed();
    const Stack likes = Rehearse();
    auto kernel = std::make_unique<QueuedKernel>(QueuedKernel{op_});
    std::vector<Tensor> results;
    for (size_t index = 0; index < likes.size(); ++index) {
      if (const c10::AliasInfo* alias = op_.schema().returns()[index].alias_info()) {
        stack.push_back(ArgumentWith(*alias));
        continue;
      }
      kernel->new_returns.push_back(index);
      stack.push_back(MapTensors(likes[index], [&](const Tensor& like) {
        return results.emplace_back(EmptyLike(like, stream_.device()));
      }));
    }
    if (!ShapesOnly()) {
      const BareKernels bare;
      kernel->stack = ArgumentsOn(at::kCPU, Backing);
      for (const Tensor& result : results) kernel->results.push_back(Backing(result));
    }
    const std::vector<FakeCudaAccess> accesses = Accesses(results);
    const FakeCudaKernel launched = {
        .name = name_.c_str(),
        .run = QueuedKernel::Run,
        .destroy = [](void* own) { delete static_cast<QueuedKernel*>(own); },
        .argument = kernel.release(),
        .accesses = accesses.data(),
        .access_count = accesses.size(),
        .flops = Flops(results),
    };
    C10_CUDA_CHECK(static_cast<cudaError_t>(fake_cuda_launch_kernel(stream_, &launched)));
  }

 private:
  at::Device FindDevice() const {
    const auto named = std::ranges::find_if(arguments_, &IValue::isDevice);
    const auto first = std::ranges::find_if(inputs_, &Tensor::is_cuda);
    const at::Device device = named != arguments_.end() ? named->toDevice() : first->device();
    const bool mixes = name_.find("index") != std::string::npos || name_.starts_with("aten::_f");
    for (const Tensor& input : inputs_) {
      TORCH_CHECK(input.device() == device || (input.is_cpu() && (input.dim() == 0 || mixes)),
                  "Expected all tensors to be on the same device, in ", name_);
    }
    return device;
  }

  // From the CUDA generator, so that saving and restoring its state works.
  void DrawSeed() {
    const auto place = op_.schema().argumentIndexWithName("generator");
    if (!place ||
        c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None)
      return;
    const IValue& given = arguments_[*place];
    at::Generator generator = given.isNone()
                                  ? at::globalContext().defaultGenerator(stream_.device())
                                  : given.toGenerator();
    constexpr uint64_t kPrime = 1000003;
    seed_ = generator.current_seed() * kPrime + generator.get_offset();
    generator.set_offset(generator.get_offset() + 4);
  }

  template <typename StandIn>
  Stack ArgumentsOn(at::Device device, const StandIn& stand_in) const {
    Stack stack;
    for (size_t index = 0; index < arguments_.size(); ++index) {
      if (formal_[index].name() == "generator") {
        stack.push_back(device.is_cpu() ? at::detail::createCPUGenerator(seed_) : IValue());
      } else {
        const IValue& argument = arguments_[index];
        stack.push_back(argument.isDevice() ? device : MapTensors(argument, stand_in));
      }
    }
    return stack;
  }

  // As the real kernel would wait for its stream, to learn a size or a value.
  bool NeedsValues() const {
    if (name_ != "aten::index") {
      return op_.hasTag(at::Tag::data_dependent_output) ||
             op_.hasTag(at::Tag::dynamic_output_shape);
    }
    return std::any_of(inputs_.begin() + 1, inputs_.end(), [](const Tensor& index) {
      return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
    });
  }

  // Runs the kernel at once on stand-ins, which checks the arguments and shows what it returns.
  Stack Rehearse() const {
    if (!NeedsValues()) {
      const at::Device device = ShapesOnly() ? at::kMeta : at::kCPU;
      try {
        return RehearseOn(device, [&](const Tensor& input) { return Zeros(input, device); });
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): zeros may be the cause
      }
    }
    stream_.synchronize();
    return RehearseOn(at::kCPU, [](const Tensor& input) {
      return input.is_cuda() ? Backing(input).clone() : Backing(input);
    });
  }

  template <typename StandIn>
  Stack RehearseOn(at::Device device, const StandIn& stand_in) const {
    Stack given;
    Stack returned;
    {
      const BareKernels bare;
      returned = given = ArgumentsOn(device, stand_in);
      op_.callBoxed(returned);
    }
    for (size_t index = 0; index < arguments_.size(); ++index) {
      if (!formal_[index].alias_info() || !arguments_[index].isTensor()) continue;
      const Tensor& out = arguments_[index].toTensor();
      const Tensor& like = given[index].toTensor();
      if (!out.defined() || out.sizes() == like.sizes()) continue;
      out.resize_(like.sizes());
      out.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides());
    }
    return returned;
  }

  const IValue& ArgumentWith(const c10::AliasInfo& alias) const {
    const auto found = std::ranges::find_if(formal_, [&](const c10::Argument& argument) {
      return argument.alias_info() && argument.alias_info()->beforeSets() == alias.beforeSets();
    });
    return arguments_[found - formal_.begin()];
  }

  std::vector<FakeCudaAccess> Accesses(const std::vector<Tensor>& results) const {
    std::vector<FakeCudaAccess> accesses;
    const auto add = [&](const Tensor& tensor, bool write) {
      if (tensor.is_cuda() && tensor.numel() > 0) accesses.push_back(AccessTo(tensor, write));
    };
    const bool overwrites =
        name_ == "aten::copy_" || name_ == "aten::fill_" || name_ == "aten::zero_";
    for (size_t index = 0; index < arguments_.size(); ++index) {
      const c10::Argument& argument = formal_[index];
      const bool written = argument.alias_info() && argument.alias_info()->isWrite();
      for (const Tensor& tensor : TensorsIn(arguments_[index])) {
        if (written) add(tensor, true);
        if (!written || !(overwrites || argument.is_out())) add(tensor, false);
      }
    }
    for (const Tensor& result : results) add(result, true);
    return accesses;
  }

  // All else is taken to be bound by memory.
  double Flops(const std::vector<Tensor>& results) const {
    if (name_ == "aten::convolution") return ConvolutionFlops(inputs_[0], inputs_[1], results[0]);
    if (name_ == "aten::convolution_backward") {
      const c10::List<bool> wanted = arguments_.back().toBoolList();
      const int products = static_cast<int>(wanted[0]) + static_cast<int>(wanted[1]);
      return products * ConvolutionFlops(inputs_[1], inputs_[2], inputs_[0]);
    }
    const size_t left = name_ == "aten::addmm" || name_ == "aten::baddbmm" ? 1 : 0;
    if (left == 0 && name_ != "aten::mm" && name_ != "aten::bmm") return 0;
    return 2 * static_cast<double>(inputs_[left].numel() * inputs_[left + 1].size(-1));
  }

  double ConvolutionFlops(const Tensor& input, const Tensor& weight, const Tensor& output) const {
    const bool transposed =
        arguments_[op_.schema().argumentIndexWithName("transposed").value_or(0)].toBool();
    const int64_t filter = weight.numel() / weight.size(0);
    return 2 * static_cast<double>((transposed ? input : output).numel() * filter);
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  const std::vector<c10::Argument>& formal_;
  const Stack arguments_;
  const std::vector<Tensor> inputs_;
  const c10::cuda::CUDAGuard guard_;
  const c10::cuda::CUDAStream stream_;
  uint64_t seed_ = 0;
};

}  // namespace sim_gpu
