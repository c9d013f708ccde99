#include "daemon/loop/listeners.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <cerrno>
#include <filesystem>

#include "common/failure.h"
#include "common/text.h"
#include "common/unix_socket.h"

namespace mtier::daemon {
namespace {

Fd OpenSpare() { return Fd(open("/dev/null", O_RDONLY | O_CLOEXEC)); }

bool IsStillAt(const Fd& file, const std::string& path) {
  struct stat held {};
  struct stat named {};
  return fstat(file.get(), &held) == 0 && stat(path.c_str(), &named) == 0 &&
         held.st_ino == named.st_ino && held.st_dev == named.st_dev;
}

// Whatever its type, a socket file refuses connections once its owner has gone.
bool IsServed(const std::string& path) {
  const Fd probe(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const int error = UnixAddress(path).Connect(probe.get());
  return error == 0 || error == EAGAIN || error == EPROTOTYPE;
}

Fd ListenAt(const std::string& path, int type, unsigned mode) {
  Fd listening(socket(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const std::string action = "listen on " + Quote(path);
  if (!listening) FailErrno(errno, action);
  if (struct stat left{}; lstat(path.c_str(), &left) == 0) {
    if (!S_ISSOCK(left.st_mode)) {
      Fail(Code::kAlreadyExists, "cannot {}: it exists and is not a socket. Give another --socket",
           action);
    }
    // The lock does not cover another program, nor a daemon whose lock file was cleaned away.
    if (IsServed(path)) {
      Fail(Code::kAlreadyExists,
           "cannot {}: another process is serving it. Stop that, or give another --socket", action);
    }
    unlink(path.c_str());
  }
  // With any other mode, even briefly, a job that is waiting for a restart would be denied. No
  // thread makes files before the loop runs.
  const mode_t usual = umask(~mode & ACCESSPERMS);
  const int error = UnixAddress(path).Bind(listening.get());
  umask(usual);
  if (error != 0) FailErrno(error, action);
  // The directory's default ACL may have narrowed it.
  if (chmod(path.c_str(), mode) != 0 || listen(listening.get(), SOMAXCONN) != 0) {
    FailErrno(errno, action);
  }
  return listening;
}

}  // namespace

SocketLock::SocketLock(const std::string& socket_path) : path_(socket_path + ".lock") {
  const std::filesystem::path directory = std::filesystem::path(path_).parent_path();
  std::error_code unmade;  // matters only if the lock cannot be opened
  if (!directory.empty()) std::filesystem::create_directories(directory, unmade);
  inherited_ = IsLeftAt(socket_path);
  // A daemon that is leaving removes the file, perhaps between this open and this lock.
  do {
    file_.Reset(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
    if (!file_) {
      Fail(Code::kPermission, "cannot create {}: {}. Give --socket a path in a writable directory",
           Quote(path_), ErrnoText(unmade ? unmade.value() : errno));
    }
    if (flock(file_.get(), LOCK_EX | LOCK_NB) != 0) {
      if (errno != EWOULDBLOCK) FailErrno(errno, "lock the socket's path");
      Fail(Code::kAlreadyExists, "another mtierd is serving {}. Stop it, or give another --socket",
           Quote(socket_path));
    }
  } while (!IsStillAt(file_, path_));
  keep_file_ = inherited_;
}

bool SocketLock::IsLeftAt(const std::string& socket_path) {
  return access((socket_path + ".lock").c_str(), F_OK) == 0;
}

SocketLock::~SocketLock() {
  if (!keep_file_ && IsStillAt(file_, path_)) unlink(path_.c_str());
}

Listener::Listener(EventLoop& loop, std::string path, int type, unsigned mode, AcceptPolicy policy)
    : path_(std::move(path)), acceptor_(loop, ListenAt(path_, type, mode), std::move(policy)) {}

Listener::~Listener() { unlink(path_.c_str()); }

Acceptor::Acceptor(EventLoop& loop, Fd socket, AcceptPolicy policy)
    : policy_(std::move(policy)),
      socket_(std::move(socket)),
      spare_(OpenSpare()),
      watch_(loop.OnNewData(socket_.get(), [this] { Accept(); })) {}

void Acceptor::Accept() {
  const auto accept = [this] {
    return Fd(accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  };
  Fd connection = accept();
  const bool full = !connection && (errno == EMFILE || errno == ENFILE);
  if (full) {
    spare_.Reset();
    connection = accept();
  }
  // Even the spare may not do: another thread can take its place. A connection left in the queue
  // would wake the loop for ever, so it then waits for the next to arrive.
  if (connection) watch_.Rearm();

  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  // Descriptors are numbered lowest first.
  if (connection &&
      (full || static_cast<rlim_t>(connection.get()) + policy_.headroom >= files.rlim_cur)) {
    const Failure why(
        Code::kUnavailable,
        fmt::format("mtierd is near its limit of {} open files. Raise its LimitNOFILE",
                    files.rlim_cur));
    if (policy_.rejected) policy_.rejected(connection, why);
    connection.Reset();
  }
  if (!spare_) spare_ = OpenSpare();
  try {
    if (connection) policy_.accepted(std::move(connection));
  } catch (const std::exception& error) {
    spdlog::debug("dropped a connection: {}", error.what());
  }
}

}  // namespace mtier::daemon
