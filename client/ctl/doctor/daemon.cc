// Whether the daemon can be reached, and if not, what stands in the way.
#include <fmt/format.h>
#include <grp.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "client/ctl/doctor/checks.h"
#include "client/ctl/formatting.h"
#include "client/ctl/verbs.h"
#include "common/places.h"
#include "common/protocol.h"
#include "common/text.h"
#include "common/unix_socket.h"

namespace mtier::ctl {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::seconds kDoctorTimeout{5};
constexpr int kMaxGroups = 65536;

std::string GroupName(gid_t gid) {
  const group* found = getgrgid(gid);
  return found != nullptr ? found->gr_name : std::to_string(gid);
}

// Asks the user database, since a process has only the groups that its user had at login.
bool UserIsListedIn(gid_t gid) {
  const passwd* user = getpwuid(geteuid());
  int count = kMaxGroups;
  std::vector<gid_t> groups(count);
  if (user == nullptr || getgrouplist(user->pw_name, user->pw_gid, groups.data(), &count) < 0) {
    return false;
  }
  return std::count(groups.begin(), groups.begin() + count, gid) > 0;
}

std::string Ownership(const struct stat& file) {
  return fmt::format("mode {:04o}, user {}, group {}", file.st_mode & ALLPERMS,
                     UserName(file.st_uid), GroupName(file.st_gid));
}

std::optional<Finding> DiagnoseDirectory(const fs::path& socket) {
  struct stat file {};
  for (fs::path part = socket.parent_path(); part.has_relative_path(); part = part.parent_path()) {
    // The deepest directory that stat can reach is the one that this user may not enter.
    if (stat(part.c_str(), &file) != 0) continue;
    return Finding{
        Level::kFailure, "socket",
        fmt::format("this user may not enter {} ({})", Quote(part.native()), Ownership(file)),
        "Have its owner open it with chmod a+x; the socket's own mode still applies."};
  }
  return std::nullopt;
}

// What keeps this user from `socket`, if its files show that.
std::optional<Finding> DiagnosePermission(const fs::path& socket) {
  struct stat file {};
  if (stat(socket.c_str(), &file) != 0) {
    return errno == EACCES ? DiagnoseDirectory(socket) : std::nullopt;
  }
  if (eaccess(socket.c_str(), W_OK) == 0) return std::nullopt;
  Finding finding{
      Level::kFailure, "socket",
      fmt::format("this user may not connect to {} ({})", Quote(socket.native()), Ownership(file))};
  const std::string group = GroupName(file.st_gid);
  if ((file.st_mode & S_IWGRP) == 0 || file.st_gid == 0) {
    finding.remedy =
        "Run mtierd with socket_mode = \"0660\" and in a group that this user can join, as the "
        "service does, or use a private daemon: mtierctl run -- COMMAND";
  } else if (UserIsListedIn(file.st_gid)) {
    finding.remedy = "This user joined its group after logging in. Log in again, or run:";
    finding.lines = {"newgrp " + group};
  } else {
    finding.remedy = "Join its group, and log in again (in a container, add the group to it):";
    finding.lines = {fmt::format("sudo usermod -aG {} {}", group, UserName(geteuid()))};
  }
  return finding;
}

Finding DiagnoseNoDaemon(std::vector<std::string> places) {
  std::error_code ignored;
  for (std::string& place : places) {
    if (!fs::is_socket(place, ignored)) {
      place = Quote(place);
    } else if (!fs::exists(place + kSideSocketSuffix, ignored)) {
      return {Level::kFailure, "daemon",
              fmt::format("{} has no {} socket beside it", Quote(place), kSideSocketSuffix),
              "In a container, mount the socket's directory, not the socket."};
    } else {
      return {Level::kFailure,
              "daemon",
              fmt::format("no mtierd is listening at {}, which one has left behind", Quote(place)),
              "See why it ended, and start it again:",
              {"journalctl -u mtierd", "sudo systemctl restart mtierd"}};
    }
  }
  return {Level::kFailure,
          "daemon",
          fmt::format("no mtierd is listening at {}", fmt::join(places, " or ")),
          "Point MTIER_SOCKET at its socket, or start it, as a service or for one command:",
          {"sudo systemctl enable --now mtierd", "mtierctl run -- COMMAND"}};
}

Finding Diagnose(const Error& error, const std::vector<std::string>& places) {
  if (error.status() == MTIER_UNAVAILABLE) return DiagnoseNoDaemon(places);
  if (error.status() == MTIER_PERMISSION) {
    for (const std::string& place : places) {
      if (std::optional<Finding> finding = DiagnosePermission(place)) return *finding;
    }
  }
  // The library's message has its own remedy.
  return {Level::kFailure, error.status() == MTIER_UNSUPPORTED ? "version" : "daemon",
          error.what()};
}

Finding CheckSocket(const std::string& path) {
  struct stat file {};
  stat(path.c_str(), &file);
  const std::string facts = fmt::format("{}, {}", Quote(path), Ownership(file));
  if ((file.st_mode & S_IWOTH) == 0) return {Level::kOk, "socket", facts};
  return {Level::kNote, "socket", facts + ": any user who can reach it may connect",
          "To admit only its group, set socket_mode = \"0660\"."};
}

Finding CheckVersions(const DaemonInfo& daemon) {
  const std::string library = mtier_version();
  if (daemon.version == library && library == MTIER_VERSION) {
    return {Level::kOk, "version", "mtierd, libmtier and mtierctl are all " + library};
  }
  return {Level::kWarning,
          "version",
          fmt::format("mtierd is {}, libmtier {} and mtierctl {}; they speak the same protocol",
                      daemon.version, library, MTIER_VERSION),
          "Install one version. After an upgrade, restart the daemon; jobs keep their tensors:",
          {"sudo systemctl restart mtierd"}};
}

// The daemon reports its pid in its own namespace. The kernel gives it in ours.
std::optional<pid_t> ListenerPid(const std::string& path) {
  const Fd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  ucred peer{};
  socklen_t size = sizeof peer;
  if (UnixAddress(path).Connect(socket.get()) == 0) {
    getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  }
  return peer.pid > 0 ? std::optional(peer.pid) : std::nullopt;
}

}  // namespace

DaemonState CheckDaemon(const std::string& socket, Findings& findings) {
  try {
    const Client client = Connect(socket, MTIER_OBSERVER, kDoctorTimeout);
    const DaemonInfo daemon = client.Daemon();
    DaemonState state{.answered = true, .pid = ListenerPid(daemon.socket), .banks = client.Banks()};
    findings.push_back({Level::kOk, "daemon", Summary(daemon)});
    findings.push_back(CheckSocket(daemon.socket));
    findings.push_back(CheckVersions(daemon));
    return state;
  } catch (const Error& error) {
    findings.push_back(Diagnose(error, SocketPaths(socket)));
    return {.absent = error.status() == MTIER_UNAVAILABLE};
  }
}

}  // namespace mtier::ctl
