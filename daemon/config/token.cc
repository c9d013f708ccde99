#include "daemon/config/token.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>

#include "common/failure.h"
#include "common/fd.h"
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

struct TokenFile {
  std::string text;  // one byte more than the limit, if there is that much
  mode_t mode = 0;
};

TokenFile ReadStart(const Setting& token_file) {
  const auto refuse = [&](int error) {
    Refuse(token_file,
           fmt::format("cannot read {}: {}", Quote(token_file.value), ErrnoText(error)));
  };
  if (token_file.value.find('\0') != std::string::npos) refuse(ENOENT);
  // A FIFO with no writer must not hang the start, and one with a writer is waited for.
  const Fd file(open(token_file.value.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
  struct stat status {};
  if (!file || fcntl(file.get(), F_SETFL, 0) != 0 || fstat(file.get(), &status) != 0) refuse(errno);
  std::string text(kMaxTokenFileBytes + 1, '\0');
  size_t done = 0;
  while (done < text.size()) {
    const ssize_t got = read(file.get(), text.data() + done, text.size() - done);
    if (got == 0) break;
    if (got < 0 && errno != EINTR) refuse(errno);
    if (got > 0) done += got;
  }
  text.resize(done);
  return {std::move(text), status.st_mode & ACCESSPERMS};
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
      (mode & S_IROTH) != 0 ? "read" : "write", Quote(token_file.value), mode,
      ShellWord(token_file.value)));
}

}  // namespace

std::string ReadToken(const Setting& token_file) {
  if (token_file.value.empty()) Refuse(token_file, "is missing");
  const std::string name = Quote(token_file.value);
  const auto [text, mode] = ReadStart(token_file);
  if (text.size() > kMaxTokenFileBytes) {
    Refuse(token_file, fmt::format("{} has more than {} bytes", name, kMaxTokenFileBytes));
  }
  std::string_view token = text;
  if (token.starts_with(kByteOrderMark)) token.remove_prefix(kByteOrderMark.size());
  token = Trim(token);
  if (token.empty()) Refuse(token_file, name + " is empty");
  if (token.size() < kLeastTokenBytes) {
    Refuse(token_file, fmt::format("the token in {} has {} bytes, and needs at least {}", name,
                                   token.size(), kLeastTokenBytes));
  }
  RequirePrivate(token_file, mode);
  return std::string(token);
}

// TOML's booleans arrive as "on" and "off".
bool ReadEncrypt(const Table& table) {
  return table.Get("encrypt", "true").Choice({"true", "on", "false", "off"}) < 2;
}

}  // namespace mtier::daemon
