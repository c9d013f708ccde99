// The CUDA driver and what it stands on. Nothing here makes a context, so it takes no GPU memory.
#include <dlfcn.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "client/ctl/doctor/checks.h"
#include "client/ctl/formatting.h"
#include "common/cuda/driver.h"
#include "common/failure.h"
#include "common/gpu_uuid.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

namespace fs = std::filesystem;

constexpr const char* kChannels = "/dev/nvidia-caps-imex-channels";

struct Gpu {
  int ordinal;
  std::string name, uuid, pci_bus_id;
  size_t bytes = 0;
  bool fabric = false;
};

std::vector<Gpu> ListGpus() {
  std::vector<Gpu> gpus;
  for (int device = 0; device < cuda::DeviceCount(); ++device) {
    std::array<char, 256> name{};
    std::array<char, 32> bus{};
    size_t bytes = 0;
    const cuda::Driver& api = cuda::Api();
    cuda::Check(api.DeviceGetName(name.data(), name.size() - 1, device), "read a GPU's name");
    cuda::Check(api.DeviceGetPCIBusId(bus.data(), bus.size() - 1, device), "read a GPU's address");
    cuda::Check(api.DeviceTotalMem(&bytes, device), "read a GPU's memory size");
    gpus.push_back(
        {device, name.data(), FormatGpuUuid(cuda::DeviceUuid(device)), bus.data(), bytes,
         cuda::Attribute(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED) == 1});
  }
  return gpus;
}

// By NVIDIA's vendor id and the class of display controllers, which needs no driver.
bool HasGpuHardware() {
  return std::ranges::any_of(Entries("/sys/bus/pci/devices"), [](const fs::path& device) {
    return ReadText(device / "vendor").starts_with("0x10de") &&
           ReadText(device / "class").starts_with("0x03");
  });
}

bool MayOpen(const fs::path& path) { return eaccess(path.c_str(), R_OK | W_OK) == 0; }

// A driver that is there and broken is a failure. The lack of one, or of a GPU, is not.
Finding DiagnoseNoCuda(const std::string& why) {
  const bool absent = Contains(why, "cannot be loaded") || Contains(why, "no GPU is visible") ||
                      Contains(why, "toolkit's stub");
  if (!absent) return {Level::kFailure, "cuda", why};
  if (!HasGpuHardware()) return {Level::kOk, "cuda", "no GPU; host, disk and dpu banks need none"};
  return {Level::kWarning, "cuda", "this machine has an NVIDIA GPU, but " + why,
          "In a container or a Slurm job, ask for the GPUs (--gpus)."};
}

Finding CheckNodes() {
  std::set<fs::path> nodes = {"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"};
  const size_t shared_nodes = nodes.size();
  for (const fs::path& path : Entries("/dev")) {
    const std::string name = path.filename();
    if (name.substr(0, name.find_last_not_of("0123456789") + 1) == "nvidia") nodes.insert(path);
  }
  if (nodes.size() == shared_nodes) nodes.insert("/dev/nvidia0");
  std::vector<std::string> missing;
  std::vector<std::string> closed;
  for (const fs::path& node : nodes) {
    if (!MayOpen(node)) (errno == ENOENT ? missing : closed).push_back(node);
  }
  if (!missing.empty()) {
    return {Level::kWarning,
            "device nodes",
            fmt::format("missing: {}", fmt::join(missing, ", ")),
            "A sandboxed daemon cannot make them. Make them at boot, before it starts:",
            {"sudo nvidia-modprobe -c 0", "sudo nvidia-modprobe -u -c 0"}};
  }
  if (!closed.empty()) {
    return {Level::kWarning, "device nodes",
            fmt::format("this user may not open {}", fmt::join(closed, ", ")),
            "Add this user and the daemon's to their group, which ls -l /dev/nvidia* shows."};
  }
  return {Level::kOk, "device nodes", fmt::format("this user may open all {}", nodes.size())};
}

// NVML is the library behind nvidia-smi. Its header comes only with the whole toolkit.
template <typename... Args>
bool CallNvml(const char* name, Args... args) {
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  return function != nullptr && reinterpret_cast<int (*)(Args...)>(function)(args...) == 0;
}

Finding CheckPersistence(const std::vector<Gpu>& gpus) {
  std::vector<int> off;
  const bool has_nvml = CallNvml("nvmlInit_v2");
  bool known = true;
  for (const Gpu& gpu : gpus) {
    void* device = nullptr;
    int mode = 1;
    known &= has_nvml &&
             CallNvml("nvmlDeviceGetHandleByPciBusId_v2", gpu.pci_bus_id.c_str(), &device) &&
             CallNvml("nvmlDeviceGetPersistenceMode", device, &mode);
    if (mode == 0) off.push_back(gpu.ordinal);
  }
  if (!off.empty()) {
    return {Level::kWarning,
            "persistence",
            fmt::format("off for GPU {}, so the driver is torn down whenever it is idle: starts "
                        "are slow, and a restart of mtierd may lose GPU shares",
                        fmt::join(off, ", ")),
            "Turn it on, and have nvidia-persistenced do so at boot:",
            {"sudo nvidia-smi -pm 1"}};
  }
  if (known) return {Level::kOk, "persistence", "on for every GPU"};
  return {Level::kNote,
          "persistence",
          "not known, since libnvidia-ml.so.1 is missing or does not say",
          "It should be on. On the host, see:",
          {"nvidia-smi --query-gpu=persistence_mode --format=csv"}};
}

Finding CheckImex(const std::vector<Gpu>& gpus) {
  if (std::ranges::none_of(gpus, &Gpu::fabric)) {
    return {Level::kOk, "imex", "not needed: these GPUs have no fabric handles"};
  }
  const std::set<fs::path> channels = Entries(kChannels);
  if (const auto open = std::ranges::find_if(channels, MayOpen); open != channels.end()) {
    return {Level::kOk, "imex", "this user may open " + open->native()};
  }
  if (!channels.empty()) {
    return {Level::kNote, "imex",
            fmt::format("this user may open no channel in {}, and so gets fd handles", kChannels),
            "For fabric handles, let this user and the daemon's read and write the same one."};
  }
  return {Level::kNote,
          "imex",
          fmt::format(
              "there is no channel in {}, so GPU banks give fd handles, which serve the whole node",
              kChannels),
          "For fabric handles, add this to a file in /etc/modprobe.d and reboot. Whoever can open "
          "the channel can reach every fabric segment.",
          {"options nvidia NVreg_CreateImexChannel0=1"}};
}

void SuggestBanks(const std::vector<Gpu>& gpus, const DaemonState& daemon, Findings& findings) {
  std::vector<int> without;
  std::vector<std::string> lines;
  for (const Gpu& gpu : gpus) {
    if (std::ranges::any_of(daemon.banks, [&](const BankInfo& bank) {
          return bank.kind == "gpu" && !IsRetired(bank) && Contains(bank.detail, gpu.uuid);
        })) {
      continue;
    }
    std::string name = fmt::format("gpu{}", gpu.ordinal);
    const auto taken = [&name](const BankInfo& bank) { return Lower(bank.name) == name; };
    while (std::ranges::any_of(daemon.banks, taken)) name += "b";
    without.push_back(gpu.ordinal);
    lines.insert(lines.end(), {"[[bank]]", fmt::format("name = \"{}\"", name), "kind = \"gpu\"",
                               fmt::format("device = \"{}\"", gpu.uuid), "size = \"50%\""});
  }
  if (without.empty()) return findings.push_back({Level::kOk, "gpu banks", "every GPU has one"});
  findings.push_back(
      {Level::kNote, "gpu banks",
       fmt::format("none {}for GPU {}; they are never implied, since that memory may be a job's",
                   daemon.answered ? "" : "known ", fmt::join(without, ", ")),
       "To lend a GPU's memory, add its lines to /etc/mtier/mtierd.toml and run mtierctl reload. "
       "Any [[bank]] replaces the default host and disk banks, so list those too. To keep "
       "its shares, give the disk bank the directory that mtierctl banks shows.",
       lines});
}

}  // namespace

void CheckGpus(const DaemonState& daemon, Findings& findings) {
  std::vector<Gpu> gpus;
  try {
    gpus = ListGpus();
    if (gpus.empty()) Fail(Code::kUnsupported, "no GPU is visible. Check nvidia-smi");
  } catch (const Failure& failure) {
    findings.push_back(DiagnoseNoCuda(failure.what()));
    if (findings.back().level != Level::kOk) findings.push_back(CheckNodes());
    return;
  }
  for (const Gpu& gpu : gpus) {
    findings.push_back(
        {Level::kOk, "cuda",
         fmt::format("GPU {} is {}, {}", gpu.ordinal, gpu.name, FormatSize(gpu.bytes))});
  }
  findings.push_back(CheckNodes());
  findings.push_back(CheckPersistence(gpus));
  findings.push_back(CheckImex(gpus));
  SuggestBanks(gpus, daemon, findings);
}

}  // namespace mtier::ctl
