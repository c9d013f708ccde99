// What every entry point does: check what C handed over, and turn exceptions into statuses.
#pragma once

#include <atomic>
#include <cstring>
#include <span>

#include "client/session.h"
#include "mtier/mtier.h"

struct mtier_client {
  mtier::client::Settings settings;
  std::atomic<mtier::client::Session*> session = nullptr;
};

namespace mtier::client {

/// Keeps `message` for mtier_last_error, and returns `status`.
mtier_status Report(mtier_status status, std::string_view message) noexcept;
/// The same, for the exception being handled.
mtier_status ReportException() noexcept;

/// Runs `body`, which returns a status or nothing.
template <typename Body>
mtier_status Guard(const Body& body) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return MTIER_OK;
    } else {
      return body();
    }
  } catch (...) {
    return ReportException();
  }
}

template <typename Pointer>
Pointer Required(Pointer pointer, const char* name) {
  if (pointer == nullptr) Fail(Code::kInvalidArgument, "{} is NULL", name);
  return pointer;
}

/// The client's session for this process.
Session& SessionOf(mtier_client* client);

/// "" for the daemon's choice.
std::string_view BankText(const char* bank);

int CheckedDevice(int32_t device);

template <typename Item>
std::span<const Item> CheckedArray(const Item* items, size_t count, size_t most, const char* name) {
  if (count > most)
    Fail(Code::kInvalidArgument, "{} {} are over the limit of {}", count, name, most);
  return {count == 0 ? nullptr : Required(items, name), count};
}

std::span<const mtier_stream> CheckedStreams(const mtier_stream* streams, size_t count);

[[noreturn]] void RefuseUnknownOption();

/// Throws unless a struct of `given` bytes can be read as one of `known`. It may be a newer
/// header's, as long as it leaves what is new at 0.
void CheckOptionsSize(const void* options, uint32_t given, size_t known);

template <typename Options>
const Options& CheckedOptions(const Options* options, const Options& defaults, uint32_t flags) {
  if (options == nullptr) return defaults;
  if (options->size != sizeof(Options)) CheckOptionsSize(options, options->size, sizeof(Options));
  if ((options->flags & ~flags) != 0) {
    Fail(Code::kUnsupported, "libmtier {} does not know the flags {:#x} here. Upgrade it",
         MTIER_VERSION, options->flags & ~flags);
  }
  return *options;
}

/// Fills the caller's struct, leaving at 0 what only a newer library knows.
template <typename Record>
void Fill(Record* out, Record record) {
  record.size = Required(out, "the record to fill")->size;
  CheckOptionsSize(nullptr, record.size, sizeof record);
  std::memset(out, 0, record.size);
  *out = record;
}

}  // namespace mtier::client
