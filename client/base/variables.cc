#include "client/base/variables.h"

#include <charconv>

#include "common/failure.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::client {
namespace {

std::string Value(const char* name) { return std::string(Trim(Environment(name))); }

}  // namespace

unsigned CountVariable(const char* name, unsigned unset, unsigned most) {
  const std::string text = Value(name);
  if (text.empty()) return unset;
  unsigned count = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, count).ptr != end || count < 1 || count > most) {
    Fail(Code::kInvalidArgument, "{} is {}. Give a number from 1 to {}", name, Quote(text), most);
  }
  return count;
}

uint64_t SizeVariable(const char* name, uint64_t unset, uint64_t least, uint64_t most) {
  const std::string text = Value(name);
  if (text.empty()) return unset;
  try {
    if (const uint64_t size = ParseSize(text); size >= least && size <= most) return size;
  } catch (const Failure&) {  // NOLINT(bugprone-empty-catch)
  }
  Fail(Code::kInvalidArgument, "{} is {}. Give a size from {} to {}", name, Quote(text),
       FormatSize(least), FormatSize(most));
}

bool SwitchVariable(const char* name) {
  const std::string text = Lower(Value(name));
  if (text == "1" || text == "on" || text == "true" || text == "yes") return true;
  if (text.empty() || text == "0" || text == "off" || text == "false" || text == "no") return false;
  Fail(Code::kInvalidArgument, "{} is {}. Give 1 or 0", name, Quote(text));
}

}  // namespace mtier::client
