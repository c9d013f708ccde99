// Part of <mtier/mtier.hpp>: blocks and their transfers.
#ifndef MTIER_BLOCK_HPP_
#define MTIER_BLOCK_HPP_

#include <chrono>
#include <cstddef>
#include <cstdint>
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

  /// The same, for elements of `own` that the blocks store as the narrower `stored`.
  Where Casting(mtier_dtype own, mtier_dtype stored) const {
    Where casting = *this;
    casting.dtype = own;
    casting.stored_dtype = stored;
    return casting;
  }

  int device = kHost;
  std::vector<mtier_stream> after;
  mtier_dtype dtype = MTIER_OPAQUE;
  mtier_dtype stored_dtype = MTIER_OPAQUE;
};

/// Destroying it neither waits nor cancels: the caller's memory must stay until it has ended.
class Transfer {
 public:
  /// One that has already succeeded.
  Transfer() = default;
  explicit Transfer(mtier_transfer* handle) : handle_(handle) {}

  mtier_transfer* get() const { return handle_.get(); }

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
  options.dtype = where.dtype;
  options.stored_dtype = where.stored_dtype;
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
  friend class Share;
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

}  // namespace mtier

#endif  // MTIER_BLOCK_HPP_
