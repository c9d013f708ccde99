#include "daemon/policy/share_name.h"

#include "common/failure.h"
#include "common/protocol.h"
#include "common/text.h"

namespace mtier::daemon {
namespace {

void CheckText(std::string_view text, std::string_view what) {
  if (text.empty()) {
    Fail(Code::kInvalidArgument, "the {} is empty. Give 1 to {} bytes of text", what,
         kMaxShareNameBytes);
  }
  if (text.size() > kMaxShareNameBytes) {
    Fail(Code::kInvalidArgument, "the {} {} is too long: it has {} bytes. Give at most {}", what,
         Quote(text), text.size(), kMaxShareNameBytes);
  }
  if (ValidUtf8(text) != text) {
    Fail(Code::kInvalidArgument, "the {} {} is not valid UTF-8. Give it in that encoding", what,
         Quote(text));
  }
  if (Printable(text) != text) {
    Fail(Code::kInvalidArgument, "the {} {} has a control character. Leave it out", what,
         Quote(text));
  }
}

}  // namespace

void CheckShareName(std::string_view name) {
  CheckText(name, "share name");
  if (name.find('/') != std::string_view::npos) {
    Fail(Code::kInvalidArgument,
         "the share name {} has a slash, which is kept for USER/NAME. Use another character",
         Quote(name));
  }
}

ShareName ParseShareName(std::string_view text) {
  ShareName parsed;
  if (const size_t slash = text.find('/'); slash != std::string_view::npos) {
    CheckText(text.substr(0, slash), "USER of USER/NAME");
    parsed.user = text.substr(0, slash);
    text.remove_prefix(slash + 1);
  }
  CheckShareName(text);
  parsed.name = text;
  return parsed;
}

}  // namespace mtier::daemon
