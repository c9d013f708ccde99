// A header-only C++17 view of <mtier/mtier.h>, whose comments say what each call does.
//
// Client, Block and Transfer are move-only and free what they hold. A Block keeps its client's
// connection alive, so they may be destroyed in any order. Failures are thrown as mtier::Error.
#ifndef MTIER_MTIER_HPP_
#define MTIER_MTIER_HPP_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "mtier/mtier.h"

namespace mtier {

class Error : public std::runtime_error {
 public:
  Error(mtier_status status, const char* message) : std::runtime_error(message), status_(status) {}
  mtier_status status() const { return status_; }

 private:
  mtier_status status_;
};

namespace detail {

inline void Check(mtier_status status) {
  if (status != MTIER_OK) throw Error(status, mtier_last_error());
}

// Runs `list(visit, context)`, converting each record. No exception may pass through the library.
template <typename Value, typename Record, typename List>
std::vector<Value> Collect(const List& list) {
  struct State {
    std::vector<Value> values;
    std::exception_ptr error;
  } state;
  const auto visit = [](const Record* record, void* context) {
    auto& own = *static_cast<State*>(context);
    try {
      own.values.emplace_back(*record);
    } catch (...) {
      own.error = std::current_exception();
    }
  };
  Check(list(+visit, &state));
  if (state.error) std::rethrow_exception(state.error);
  return std::move(state.values);
}

}  // namespace detail

inline constexpr int kHost = MTIER_HOST;

/// A bank by name or number, or by default the daemon's choice.
class BankRef {
 public:
  BankRef() = default;
  BankRef(std::string name) : text_(std::move(name)) {}
  BankRef(const char* name) {
    if (name != nullptr) text_ = name;
  }
  BankRef(int number) : text_(std::to_string(number)) {}

  const char* c_str() const { return text_ ? text_->c_str() : nullptr; }

 private:
  std::optional<std::string> text_;
};

/// Where the caller's memory is, and the stream that a transfer follows.
struct Where {
  Where() = default;
  /// GPU memory. `stream` is a cudaStream_t or CUstream of that GPU.
  explicit Where(int gpu, void* stream = nullptr) : device(gpu), after({{stream, gpu}}) {}

  int device = kHost;
  std::vector<mtier_stream> after;
};

/// Destroying it neither waits nor cancels: the caller's memory must stay until it has ended.
class Transfer {
 public:
  /// One that has already succeeded.
  Transfer() = default;
  explicit Transfer(mtier_transfer* handle) : handle_(handle) {}

  void Wait() const { detail::Check(mtier_transfer_wait(handle_.get(), MTIER_FOREVER)); }
  /// False if it is still under way.
  bool WaitFor(std::chrono::microseconds timeout) const {
    const auto status =
        mtier_transfer_wait(handle_.get(), timeout.count() < 0 ? 0 : timeout.count());
    if (status != MTIER_TIMEOUT) detail::Check(status);
    return status == MTIER_OK;
  }
  bool Ready() const { return WaitFor({}); }
  /// Work put on `stream` from now on follows the transfer.
  void Precede(const mtier_stream& stream) const {
    detail::Check(mtier_transfer_precede(handle_.get(), &stream));
  }

 private:
  struct Release {
    void operator()(mtier_transfer* handle) const { mtier_transfer_release(handle); }
  };
  std::unique_ptr<mtier_transfer, Release> handle_;
};

namespace detail {

inline Transfer Start(decltype(mtier_write)* start, mtier_client* client, const mtier_span* spans,
                      size_t count, const Where& where, bool wait) {
  mtier_transfer_options options = MTIER_TRANSFER_OPTIONS_INIT;
  options.device = where.device;
  options.streams = where.after.data();
  options.stream_count = static_cast<uint32_t>(where.after.size());
  mtier_transfer* handle = nullptr;
  Check(start(client, spans, count, &options, wait ? nullptr : &handle));
  return Transfer(handle);
}

}  // namespace detail

class Block {
 public:
  Block() = default;
  Block(Block&& other) noexcept { *this = std::move(other); }
  Block& operator=(Block&& other) noexcept {
    if (this == &other) return *this;
    Drop();
    client_ = std::move(other.client_);
    id_ = std::exchange(other.id_, 0);
    size_ = std::exchange(other.size_, 0);
    return *this;
  }
  ~Block() { Drop(); }

  explicit operator bool() const { return id_ != 0; }
  mtier_block id() const { return id_; }
  uint64_t size() const { return size_; }
  uint32_t bank_id() const {
    mtier_block_info info = MTIER_BLOCK_INFO_INIT;
    detail::Check(mtier_block_describe(client_.get(), id_, &info));
    return info.bank_id;
  }

  /// For a batch: the whole block, or `length` bytes from `offset`.
  mtier_span Span(const void* pointer) const { return Span(pointer, 0, size_); }
  mtier_span Span(const void* pointer, uint64_t offset, uint64_t length) const {
    return {id_, offset, const_cast<void*>(pointer), length};
  }

  /// These copy the whole block.
  void Write(const void* from, const Where& where = {}) { Start(mtier_write, from, where, true); }
  void Read(void* to, const Where& where = {}) const { Start(mtier_read, to, where, true); }
  [[nodiscard]] Transfer WriteAsync(const void* from, const Where& where = {}) {
    return Start(mtier_write, from, where, false);
  }
  [[nodiscard]] Transfer ReadAsync(void* to, const Where& where = {}) const {
    return Start(mtier_read, to, where, false);
  }

  void* View(int device = kHost) {
    void* address = nullptr;
    detail::Check(mtier_block_view(client_.get(), id_, device, &address));
    return address;
  }

  /// Frees it once the work now on `streams` is done: those whose kernels use a view of it.
  void Free(const std::vector<mtier_stream>& streams = {}) {
    if (id_ != 0) detail::Check(mtier_free(client_.get(), id_, streams.data(), streams.size()));
    id_ = 0;
    *this = Block();
  }

 private:
  friend class Client;
  Block(std::shared_ptr<mtier_client> client, mtier_block id, uint64_t size)
      : client_(std::move(client)), id_(id), size_(size) {}

  void Drop() noexcept {
    if (id_ != 0) mtier_free(client_.get(), id_, nullptr, 0);
  }
  Transfer Start(decltype(mtier_write)* start, const void* pointer, const Where& where,
                 bool wait) const {
    const mtier_span span = Span(pointer);
    return detail::Start(start, client_.get(), &span, 1, where, wait);
  }

  std::shared_ptr<mtier_client> client_;
  mtier_block id_ = 0;
  uint64_t size_ = 0;
};

/// These three own their text, and otherwise are the C records.
struct DaemonInfo {
  explicit DaemonInfo(const mtier_daemon_info& c)
      : version(c.version),
        socket(c.socket),
        boot_id(c.boot_id),
        protocol_version(c.protocol_version),
        pid(c.pid),
        client_count(c.client_count),
        bank_count(c.bank_count),
        uptime_seconds(c.uptime_seconds) {}

  std::string version, socket, boot_id;
  uint32_t protocol_version, pid, client_count, bank_count;
  uint64_t uptime_seconds;
};

struct BankInfo {
  explicit BankInfo(const mtier_bank_info& c)
      : id(c.id),
        name(c.name),
        kind(c.kind),
        state(c.state),
        detail(c.detail),
        capacity_bytes(c.capacity_bytes),
        leased_bytes(c.leased_bytes),
        available_bytes(c.available_bytes),
        peak_bytes(c.peak_bytes),
        reserve_bytes(c.reserve_bytes),
        fallbacks(c.fallbacks, c.fallbacks + c.fallback_count) {
    if (c.overflow_bank_id >= 0) overflow_bank_id = c.overflow_bank_id;
  }

  uint32_t id;
  std::string name, kind, state, detail;
  uint64_t capacity_bytes, leased_bytes, available_bytes, peak_bytes, reserve_bytes;
  std::vector<std::string> fallbacks;
  std::optional<uint32_t> overflow_bank_id;
};

struct ClientInfo {
  explicit ClientInfo(const mtier_client_info& c)
      : pid(c.pid), uid(c.uid), job(c.job), command(c.command) {
    for (uint32_t i = 0; i < c.holding_count; ++i) holdings.push_back(*c.holdings[i]);
  }

  uint32_t pid, uid;
  std::string job, command;
  std::vector<mtier_holding> holdings;
};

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
    const mtier_allocate_options options = OptionsFor(device);
    mtier_block id = 0;
    detail::Check(mtier_allocate(get(), bank.c_str(), bytes, &options, &id, nullptr));
    return {client_, id, bytes};
  }
  void Reserve(uint64_t bytes, const BankRef& bank = {}, int device = kHost) const {
    const mtier_allocate_options options = OptionsFor(device);
    detail::Check(mtier_reserve(get(), bank.c_str(), bytes, &options));
  }
  /// For these two, the default is every bank.
  void Trim(const BankRef& bank = {}) const { detail::Check(mtier_trim(get(), bank.c_str())); }
  mtier_usage Usage(const BankRef& bank = {}) const {
    mtier_usage usage = MTIER_USAGE_INIT;
    detail::Check(mtier_get_usage(get(), bank.c_str(), &usage));
    return usage;
  }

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
  std::vector<BankInfo> Banks() const {
    return detail::Collect<BankInfo, mtier_bank_info>(
        [this](auto visit, void* context) { return mtier_list_banks(get(), visit, context); });
  }
  std::vector<ClientInfo> Clients() const {
    return detail::Collect<ClientInfo, mtier_client_info>(
        [this](auto visit, void* context) { return mtier_list_clients(get(), visit, context); });
  }

 private:
  static mtier_allocate_options OptionsFor(int device) {
    mtier_allocate_options options = MTIER_ALLOCATE_OPTIONS_INIT;
    options.device = device;
    return options;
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
