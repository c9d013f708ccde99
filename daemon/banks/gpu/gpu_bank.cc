#include "daemon/banks/gpu/gpu_bank.h"

#include <array>
#include <atomic>
#include <thread>

#include "common/clock.h"
#include "common/failure.h"
#include "common/gpu_uuid.h"
#include "common/protocol.h"
#include "common/text.h"
#include "daemon/banks/gpu/segments.h"

namespace mtier::daemon {
namespace {

using namespace std::chrono_literals;
using cuda::Api;
using cuda::Check;

// The driver frees a dead client's imports a little after its socket closes, and gives no sign.
constexpr auto kDriverLag = 2s;
constexpr auto kRetryPause = 20ms;

enum class HandleChoice { kAuto, kFabric, kFd, kIpc };

// Records when its segment is freed, so that Create knows how long to retry.
class TimedSegment final : public Segment {
 public:
  TimedSegment(std::unique_ptr<Segment> segment, std::atomic<Deadline>& ended_at)
      : segment_(std::move(segment)), ended_at_(ended_at) {}
  ~TimedSegment() override { ended_at_ = Clock::now(); }
  Handle Export(v1::HandleType type) const override { return segment_->Export(type); }
  void Seal() override { segment_->Seal(); }
  bool InUse() const override { return segment_->InUse(); }

 private:
  std::unique_ptr<Segment> segment_;
  std::atomic<Deadline>& ended_at_;
};

HandleChoice ReadHandleChoice(const Setting& setting) {
  return static_cast<HandleChoice>(setting.Choice({"auto", "fabric", "fd", "ipc"}));
}

// Empty for a UUID.
std::optional<uint32_t> ReadOrdinal(const Setting& setting) {
  const std::string text = setting.Text();
  if (ParseGpuUuid(text)) return std::nullopt;
  if (const auto ordinal = ParseNumber(text)) return ordinal;
  setting.Reject(fmt::format("{} is not a GPU's number or UUID. See nvidia-smi -L", Quote(text)));
}

size_t ChooseDevice(const Setting& setting, const std::vector<std::string>& uuids) {
  const std::optional<uint32_t> ordinal = ReadOrdinal(setting);
  std::string seen;
  for (size_t device = 0; device < uuids.size(); ++device) {
    if (ordinal ? *ordinal == device : ParseGpuUuid(setting.Text()) == uuids[device]) return device;
    seen += fmt::format("{}{} ({})", device == 0 ? "" : ", ", device, FormatGpuUuid(uuids[device]));
  }
  setting.Reject(
      fmt::format("there is no GPU {}. The daemon sees {}", Quote(setting.Text()), seen));
}

int ReadDevice(const Setting& setting) {
  const auto uuids = setting.Parse([](auto&) { return VisibleGpus(); });
  return static_cast<int>(ChooseDevice(setting, uuids));
}

class GpuBank final : public Bank {
 public:
  explicit GpuBank(const Table& settings) : device_(ReadDevice(settings.Get("device", "0"))) {
    facts_.kind = v1::BANK_KIND_GPU;
    facts_.gpu_uuid = cuda::DeviceUuid(device_);
    ChooseHandles(settings.Get("handle", "auto"));
    facts_.granularity =
        handle_bits_ == 0 ? kIpcGranularity : VmmGranularity(device_, handle_bits_);
    size_t total = 0;
    Check(Api().DeviceTotalMem(&total, device_), "read the GPU's memory size");
    facts_.most_capacity = total;
    facts_.capacity = Measure(settings.Get("size", ""));
    std::array<char, 256> name{};
    Check(Api().DeviceGetName(name.data(), name.size() - 1, device_), "read the GPU's name");
    name_ = name.data();
  }

  const BankFacts& facts() const override { return facts_; }

  // Makes the context now, so that the first lease does not wait for it and a failure shows early.
  void Start() override {
    if (handle_bits_ == 0) const cuda::DeviceScope scope(device_);
  }

  bool ReachableFrom(const std::string& gpu_uuid) const override {
    // Of a GPU that the daemon cannot see, only the client can find out.
    const std::optional<int> user = cuda::FindDevice(gpu_uuid);
    int reachable = 1;
    if (user && *user != device_) Api().DeviceCanAccessPeer(&reachable, *user, device_);
    return reachable != 0;
  }

  std::unique_ptr<Segment> Create(uint64_t size, const SegmentRequest&) override {
    // NOLINTNEXTLINE(clang-analyzer-deadcode.DeadStores): it does not follow exceptions
    const Deadline give_up = ended_at_.load() + kDriverLag;
    while (true) {
      try {
        return std::make_unique<TimedSegment>(handle_bits_ == 0
                                                  ? CreateIpcSegment(device_, size)
                                                  : CreateVmmSegment(device_, handle_bits_, size),
                                              ended_at_);
      } catch (const Failure& failure) {
        if (failure.code() != Code::kOutOfMemory) throw;
      }
      if (Clock::now() >= give_up) {
        Fail(Code::kOutOfMemory, "{} has less than that free; nvidia-smi shows who uses it",
             FormatGpuUuid(facts_.gpu_uuid));
      }
      std::this_thread::sleep_for(kRetryPause);
    }
  }

  void Uncount(uint64_t) override { ended_at_ = Clock::now(); }

  uint64_t Measure(const Setting& size) const override {
    return ReadCapacity(size, facts_.granularity, facts_.most_capacity,
                        fmt::format("of GPU {}", device_));
  }

  void Describe(v1::Bank& bank) const override {
    const v1::HandleType best = facts_.handle_types.front();
    const char* handles = best == v1::HANDLE_TYPE_CUDA_FD ? "fd" : "ipc";
    if (best == v1::HANDLE_TYPE_CUDA_FABRIC) handles = "fabric";
    bank.set_detail(
        fmt::format("{}, {}, {} handles", name_, FormatGpuUuid(facts_.gpu_uuid), handles));
    if (!fallback_.empty()) bank.add_fallbacks(fallback_);
  }

 private:
  void ChooseHandles(const Setting& setting) {
    const HandleChoice choice = ReadHandleChoice(setting);
    if (choice == HandleChoice::kIpc) {
      facts_.handle_types = {v1::HANDLE_TYPE_CUDA_IPC};
      return;
    }
    for (const auto needed : {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
                              CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED}) {
      if (cuda::Attribute(device_, needed) != 1) {
        setting.Reject(
            "this GPU cannot share virtual memory. Use ipc, whose tensors end with the daemon");
      }
    }
    if (choice != HandleChoice::kFd) {
      const std::string problem = FabricProblem(device_);
      if (problem.empty()) {
        facts_.handle_types.push_back(v1::HANDLE_TYPE_CUDA_FABRIC);
        handle_bits_ |= CU_MEM_HANDLE_TYPE_FABRIC;
      } else if (choice == HandleChoice::kFabric) {
        setting.Reject(problem + ". Use auto or fd");
      } else {
        fallback_ = "fd handles: " + problem;
      }
    }
    // On auto both are made, since a client may lack the channel that the daemon has.
    if (choice != HandleChoice::kFabric) {
      facts_.handle_types.push_back(v1::HANDLE_TYPE_CUDA_FD);
      handle_bits_ |= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    }
  }

  int device_;
  BankFacts facts_;
  unsigned handle_bits_ = 0;  // none for legacy IPC
  std::string name_;
  std::string fallback_;
  std::atomic<Deadline> ended_at_{Deadline()};
};

}  // namespace

std::unique_ptr<Bank> OpenGpuBank(const Table& settings) {
  CheckGpuSettings(settings);
  return std::make_unique<GpuBank>(settings);
}

std::unique_ptr<Bank> OpenProbedGpuBank(const Table& settings,
                                        const std::vector<std::string>& probed) {
  const std::string& uuid = probed[ChooseDevice(settings.Get("device", "0"), probed)];
  std::string problem = "it appeared after mtierd had initialised CUDA";
  try {
    if (cuda::FindDevice(uuid)) problem.clear();
  } catch (const Failure& failure) {
    problem = failure.what();
  }
  if (problem.empty()) return OpenGpuBank(settings);
  Fail(Code::kUnavailable, "only a new process can use {} ({}). Restart mtierd",
       FormatGpuUuid(uuid), problem);
}

void CheckGpuSettings(const Table& settings) {
  ReadOrdinal(settings.Get("device", "0"));
  ReadHandleChoice(settings.Get("handle", "auto"));
  ReadCapacity(settings.Get("size", ""), kUsualGpuGranularity, kMaxBytes, "that a bank may have");
}

std::vector<std::string> VisibleGpus() {
  std::vector<std::string> uuids(cuda::DeviceCount());
  for (size_t device = 0; device < uuids.size(); ++device) {
    uuids[device] = cuda::DeviceUuid(static_cast<int>(device));
  }
  return uuids;
}

}  // namespace mtier::daemon
