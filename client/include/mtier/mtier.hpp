// A header-only C++17 view of <mtier/mtier.h>, whose parts say what each call does.
//
// Client, Block, Transfer and Share are move-only and free what they hold. A Block or Share keeps
// its client's connection alive, so they may be destroyed in any order. Failures are thrown as
// mtier::Error.
#ifndef MTIER_MTIER_HPP_
#define MTIER_MTIER_HPP_

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "mtier/block.hpp"
#include "mtier/info.hpp"
#include "mtier/mtier.h"
#include "mtier/share.hpp"

namespace mtier {

class Client {
 public:
  /// Connects to the daemon that the environment names, or to the system's.
  Client() { Connect(nullptr); }
  explicit Client(const mtier_connect_options& options) { Connect(&options); }
  explicit Client(const std::string& socket) {
    mtier_connect_options options = MTIER_CONNECT_OPTIONS_INIT;
    options.socket = socket.c_str();
    Connect(&options);
  }
  Client(Client&&) noexcept = default;
  Client& operator=(Client&&) noexcept = default;

  mtier_client* get() const { return client_.get(); }

  /// `device` is where the data will come from.
  Block Allocate(uint64_t bytes, const BankRef& bank = {}, int device = kHost) {
    return Allocate(bytes, bank, OptionsFor(device));
  }
  void Reserve(uint64_t bytes, const BankRef& bank = {}, int device = kHost) const {
    const mtier_allocate_options options = OptionsFor(device);
    detail::Check(mtier_reserve(get(), bank.c_str(), bytes, &options));
  }
  /// For these four, the default is every bank.
  void Trim(const BankRef& bank = {}) const { detail::Check(mtier_trim(get(), bank.c_str())); }
  mtier_usage Usage(const BankRef& bank = {}) const {
    mtier_usage usage = MTIER_USAGE_INIT;
    detail::Check(mtier_get_usage(get(), bank.c_str(), &usage));
    return usage;
  }

  void ResetPeak(const BankRef& bank = {}) const {
    detail::Check(mtier_reset_peak(get(), bank.c_str()));
  }
  /// Returns the limit before.
  uint64_t SetLimit(mtier_limit limit, uint64_t bytes, const BankRef& bank = {}) const {
    uint64_t before = 0;
    detail::Check(mtier_set_limit(get(), bank.c_str(), limit, bytes, &before));
    return before;
  }

  /// Never overflows to a disk or dpu bank, so that it can be viewed.
  Block AllocateAddressable(uint64_t bytes, const BankRef& bank = {}, int device = kHost) {
    return Allocate(bytes, bank, OptionsFor(device, MTIER_ADDRESSABLE));
  }

  /// A block to write and then publish.
  Block AllocateForShare(uint64_t bytes, const BankRef& bank = {}, int device = kHost) {
    return Allocate(bytes, bank, OptionsFor(device, MTIER_FOR_SHARE));
  }
  /// The bank to allocate in, for a block that will replace this share.
  BankRef FindShareBank(const std::string& name) const {
    int32_t bank_id = -1;
    detail::Check(mtier_find_share_bank(get(), detail::Text(name), &bank_id));
    return bank_id < 0 ? BankRef() : BankRef(bank_id);
  }
  /// Returns the new version.
  uint64_t Publish(const std::string& name, Block block, const Manifest& manifest,
                   const PublishOptions& options = {}) const {
    const uint64_t version = detail::Publish(get(), name, block.id(), manifest, options);
    block.id_ = 0;
    return version;
  }
  /// Waits up to `wait` for a version after `newer_than`. `device` is the GPU that will use it.
  Share Attach(const std::string& name, std::chrono::milliseconds wait = {}, int device = kHost,
               uint64_t newer_than = 0) {
    mtier_attach_options options = MTIER_ATTACH_OPTIONS_INIT;
    options.wait_ms = wait.count() < 0 ? 0 : wait.count();
    options.device = device;
    options.newer_than = newer_than;
    const mtier_share* share = nullptr;
    detail::Check(mtier_attach(get(), detail::Text(name), &options, &share));
    const std::unique_ptr<const mtier_share, void (*)(const mtier_share*)> owner(
        share, mtier_share_release);
    return {Block(client_, share->block, share->info->size_bytes), *share};
  }
  void Unpublish(const std::string& name) const {
    detail::Check(mtier_unpublish(get(), detail::Text(name)));
  }
  std::vector<ShareInfo> Shares() const { return ListShares(nullptr); }
  std::optional<ShareInfo> FindShare(const std::string& name) const {
    std::vector<ShareInfo> found = ListShares(detail::Text(name));
    return found.empty() ? std::nullopt : std::optional(std::move(found.front()));
  }

  /// For administrators. Returns the bytes freed; the default is every bank.
  uint64_t TrimClients(const BankRef& bank = {}) const {
    uint64_t freed = 0;
    detail::Check(mtier_trim_clients(get(), bank.c_str(), &freed));
    return freed;
  }
  void ResizeBank(const BankRef& bank, const std::string& size) const {
    detail::Check(mtier_resize_bank(get(), bank.c_str(), detail::Text(size)));
  }
  void ReloadDaemon() const { detail::Check(mtier_reload_daemon(get())); }

  /// Each starts a batch as one transfer.
  [[nodiscard]] Transfer WriteAsync(const std::vector<mtier_span>& spans,
                                    const Where& where = {}) const {
    return detail::Start(mtier_write, get(), spans.data(), spans.size(), where, false);
  }
  [[nodiscard]] Transfer ReadAsync(const std::vector<mtier_span>& spans,
                                   const Where& where = {}) const {
    return detail::Start(mtier_read, get(), spans.data(), spans.size(), where, false);
  }

  DaemonInfo Daemon() const {
    return detail::Collect<DaemonInfo, mtier_daemon_info>([this](auto visit, void* context) {
             return mtier_describe_daemon(get(), visit, context);
           })
        .at(0);
  }
  BankInfo Bank(const BankRef& bank = {}) const {
    return detail::Collect<BankInfo, mtier_bank_info>([&](auto visit, void* context) {
             return mtier_describe_bank(get(), bank.c_str(), visit, context);
           })
        .at(0);
  }
  std::vector<BankInfo> Banks() const {
    return detail::Collect<BankInfo, mtier_bank_info>(
        [this](auto visit, void* context) { return mtier_list_banks(get(), visit, context); });
  }
  std::vector<ClientInfo> Clients() const {
    return detail::Collect<ClientInfo, mtier_client_info>(
        [this](auto visit, void* context) { return mtier_list_clients(get(), visit, context); });
  }

 private:
  static mtier_allocate_options OptionsFor(int device, uint32_t flags = 0) {
    mtier_allocate_options options = MTIER_ALLOCATE_OPTIONS_INIT;
    options.device = device;
    options.flags = flags;
    return options;
  }
  Block Allocate(uint64_t bytes, const BankRef& bank, const mtier_allocate_options& options) {
    mtier_block id = 0;
    detail::Check(mtier_allocate(get(), bank.c_str(), bytes, &options, &id, nullptr));
    return {client_, id, bytes};
  }
  std::vector<ShareInfo> ListShares(const char* name) const {
    return detail::Collect<ShareInfo, mtier_share_info>(
        [&](auto visit, void* context) { return mtier_list_shares(get(), name, visit, context); });
  }
  void Connect(const mtier_connect_options* options) {
    mtier_client* client = nullptr;
    detail::Check(mtier_connect(options, &client));
    client_.reset(client, mtier_disconnect);
  }

  std::shared_ptr<mtier_client> client_;
};

}  // namespace mtier

#endif  // MTIER_MTIER_HPP_
