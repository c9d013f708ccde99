// What every kind of bank promises. A kind joins by instantiating BankContract with a Subject.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <ostream>
#include <span>

#include "daemon/banks/bank.h"

namespace mtier::daemon {

using Visit = std::function<void(std::span<unsigned char>)>;

struct Subject {
  const char* name;
  /// The bank's SPEC, without a size. Whatever it names must last for the whole run.
  std::function<std::string()> spec;
  v1::HandleType handle_type;
  /// Shows `visit` a segment's bytes and keeps its changes, as a client would. It runs in another
  /// process, and throws if it cannot. Where it can tell, it writes nothing if nothing changed.
  void (*reach)(const Handle& handle, uint64_t size, const Visit& visit);
  /// The bytes that the bank has been given, by the count of whatever gave them.
  uint64_t (*held)();
  /// Whether what is there to be had is known before the bank starts.
  bool knows_its_limit = true;
};

inline void PrintTo(const Subject& subject, std::ostream* out) { *out << subject.name; }

/// Opens and starts a bank.
std::unique_ptr<Bank> StartBank(const std::string& spec);

class BankContract : public testing::TestWithParam<Subject> {
 protected:
  /// Not a whole number of huge pages, where the bank allows that.
  uint64_t SegmentSize() const;
  /// Has a client fill the segment with `value`. Returns how many bytes had that value already.
  static uint64_t Fill(const Segment& segment, uint64_t size, unsigned char value);

  std::unique_ptr<Bank> bank_ = StartBank(GetParam().spec() + ",size=64MiB");
};

}  // namespace mtier::daemon
