#include "common/wire/ucx.h"

#include <filesystem>
#include <vector>

#include "common/threads.h"
#include "common/wire/ucx_loader.h"

namespace mtier::wire {
namespace {

void Check(ucx::Error error) {
  if (error != nullptr) throw Broken(error);
}

class PluginWire final : public UcxWire {
 public:
  PluginWire(int socket, Timeout timeout) : plugin_(ucx::LoadPlugin()) {
    Check(plugin_.open(socket, timeout.count(), &link_));
  }
  PluginWire(const PluginWire&) = delete;
  PluginWire& operator=(const PluginWire&) = delete;
  ~PluginWire() override { plugin_.close(link_); }

  std::string address() const override {
    const ucx::Bytes bytes = plugin_.address(link_);
    return {static_cast<const char*>(bytes.data), bytes.size};
  }

  void Connect(const std::string& peer_address, uint64_t tag) override {
    Check(plugin_.connect(link_, {peer_address.data(), peer_address.size()}, tag));
  }

  void Send(std::initializer_list<std::span<const std::byte>> parts) override {
    std::vector<ucx::Bytes> plain;
    plain.reserve(parts.size());
    for (const auto part : parts) plain.push_back({part.data(), part.size()});
    Check(plugin_.send(link_, plain.data(), plain.size()));
  }

  void Receive(std::span<std::byte> part) override {
    Check(plugin_.receive(link_, part.data(), part.size()));
  }

  bool Await(Deadline deadline) override {
    bool came = false;
    do {
      Check(plugin_.await(link_, MillisecondsUntil(deadline), &came));
    } while (!came && Clock::now() < deadline);
    return came;
  }

  bool TakesGpuMemory() const override { return plugin_.takes_gpu_memory(link_); }

 private:
  const ucx::Plugin& plugin_;
  ucx::Link* link_ = nullptr;
};

}  // namespace

std::unique_ptr<UcxWire> OpenUcxWire(int socket, Timeout timeout) {
  const SignalsBlocked blocked;
  try {
    return std::make_unique<PluginWire>(socket, timeout);
  } catch (const Failure& failure) {
    Fail(Code::kUnsupported, "cannot use UCX: {}. Or use transport=tcp", failure.what());
  }
}

bool HasUcx() { return ucx::FindPlugin().has_value() && ucx::UcxIsInstalled(); }

bool HasRdma() {
  std::error_code error;
  return !std::filesystem::is_empty("/sys/class/infiniband", error) && !error;
}

}  // namespace mtier::wire
