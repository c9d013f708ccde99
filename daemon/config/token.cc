#include "daemon/config/token.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>

#include "common/text.h"

namespace mtier::daemon {
namespace {

constexpr size_t kLeastTokenBytes = 8;
constexpr size_t kMaxTokenFileBytes = 4096;

[[noreturn]] void Refuse(const Setting& token_file, std::string_view problem) {
  token_file.Reject(fmt::format(
      "{}. An agent and its nodes each need a copy of one secret file, which mtierd can read. "
      "Make it with: (umask 077; head -c 32 /dev/urandom | base64 > FILE)",
      problem));
}

std::string ShellWord(std::string_view path) {
  std::string word = "'";
  for (const char c : path) word += c == '\'' ? R"('\'')" : std::string(1, c);
  return Printable(word) + "'";
}

// A group may have access: that is how root gives a file to a service, and systemd a credential.
void RequirePrivate(const Setting& token_file, mode_t mode) {
  if ((mode & (S_IROTH | S_IWOTH)) == 0) return;
  token_file.Reject(fmt::format(
      "every user can {} {} (mode {:04o}), and whoever has the token can act as any user at the "
      "agent. Let mtierd's user or group own the file, and run: chmod o-rw {}",
      (mode & S_IROTH) != 0 ? "read" : "write", Quote(token_file.Text()), mode,
      ShellWord(token_file.Text())));
}

}  // namespace

std::string ReadToken(const Setting& token_file) {
  const std::string path = token_file.Text();
  if (path.empty()) Refuse(token_file, "is missing");
  const std::string name = Quote(path);
  if (path.find('\0') != std::string::npos) Refuse(token_file, name + " is not a path");
  // A FIFO with no writer must not hang the start, and one with a writer is waited for.
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
  struct stat status {};
  const bool opened = file && fcntl(file.get(), F_SETFL, 0) == 0 && fstat(file.get(), &status) == 0;
  const auto text = opened ? ReadUpTo(file, kMaxTokenFileBytes) : std::nullopt;
  if (!text) Refuse(token_file, fmt::format("cannot read {}: {}", name, ErrnoText(errno)));
  if (text->size() > kMaxTokenFileBytes) {
    Refuse(token_file, fmt::format("{} has more than {} bytes", name, kMaxTokenFileBytes));
  }
  std::string_view token = *text;
  if (token.starts_with(kByteOrderMark)) token.remove_prefix(kByteOrderMark.size());
  token = Trim(token);
  if (token.empty()) Refuse(token_file, name + " is empty");
  if (token.size() < kLeastTokenBytes) {
    Refuse(token_file, fmt::format("the token in {} has {} bytes, and needs at least {}", name,
                                   token.size(), kLeastTokenBytes));
  }
  RequirePrivate(token_file, status.st_mode & ACCESSPERMS);
  return std::string(token);
}

bool ReadEncrypt(const Table& table) { return table.Get("encrypt", "true").Boolean(); }

}  // namespace mtier::daemon
