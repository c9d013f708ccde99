// What every entry point of libmtier and libmtier_kernels does: check what C handed over, and turn
// exceptions into statuses. Each library has a copy, and so a last error, of its own.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>
#include <string_view>
#include <type_traits>

#include "common/failure.h"
#include "mtier/allocator.h"
#include "mtier/kernels.h"
#include "mtier/mtier.h"

namespace mtier::client {

/// This thread's.
const char* LastError();
/// Keeps `message` for LastError, and returns `status`.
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

template <typename Item>
std::span<const Item> CheckedArray(const Item* items, size_t count, size_t most, const char* name) {
  if (count > most)
    Fail(Code::kInvalidArgument, "{} {} are over the limit of {}", count, name, most);
  return {count == 0 ? nullptr : Required(items, name), count};
}

[[noreturn]] void RefuseUnknownOption();

/// What a struct's size was in the first release. A program built then gives no more, for good. A
/// struct that grows must be listed here, as a test checks.
template <typename Struct>
inline constexpr size_t kFirstSize = sizeof(Struct);
template <>
inline constexpr size_t kFirstSize<mtier_attach_options> = 24;

/// Throws unless `given` is the size of some release's struct.
void CheckStructSize(uint32_t given, size_t first);

/// The same, and if a newer header's struct sets what this library would ignore in silence.
template <typename Struct>
void CheckStruct(const Struct& given) {
  CheckStructSize(given.size, kFirstSize<Struct>);
  const auto* bytes = reinterpret_cast<const char*>(&given);
  for (size_t at = sizeof given; at < given.size; ++at) {
    if (bytes[at] != 0) RefuseUnknownOption();
  }
}

/// What an older header's struct lacks comes from `defaults`.
template <typename Options>
Options CheckedOptions(const Options* options, const Options& defaults, uint32_t flags) {
  if (options == nullptr) return defaults;
  Options own = defaults;
  CheckStruct(*options);
  std::memcpy(&own, options, std::min<size_t>(options->size, sizeof own));
  if ((own.flags & ~flags) != 0) {
    Fail(Code::kUnsupported, "libmtier {} does not know the flags {:#x} here. Upgrade it",
         MTIER_VERSION, own.flags & ~flags);
  }
  return own;
}

/// Fills as much as the caller's struct has, leaving at 0 what only a newer library knows.
template <typename Record>
void Fill(Record* out, Record record) {
  record.size = Required(out, "the record to fill")->size;
  CheckStructSize(record.size, kFirstSize<Record>);
  std::memset(out, 0, record.size);
  std::memcpy(out, &record, std::min<size_t>(record.size, sizeof record));
}

}  // namespace mtier::client
