#include "tests/common/wire_support.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <future>
#include <random>

namespace mtier::test {

Bytes Noise(size_t size, unsigned seed) {
  std::minstd_rand random(seed);
  Bytes bytes(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

Sockets::Sockets(const std::string& host) {
  wire::Address address = wire::Resolve({host, 0}).front();
  auto* name = reinterpret_cast<sockaddr*>(&address.storage);
  const Fd listener(::socket(name->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (bind(listener.get(), name, address.length) != 0 || listen(listener.get(), 1) != 0 ||
      getsockname(listener.get(), name, &address.length) != 0) {
    FailErrno(errno, "listen");
  }
  near = wire::NewSocket(address);
  wire::Connect(near.get(), address, kLongPatience);
  far.Reset(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

Wires::Wires(std::string_view transport, wire::Timeout near_patience) {
  auto other =
      std::async(std::launch::async, OpenWire, transport, sockets.far.get(), kLongPatience);
  near = OpenWire(transport, sockets.near.get(), near_patience);
  far = other.get();
}

Peer::Peer(std::string transport, std::string action, std::string program,
           std::vector<std::string> variables) {
  std::vector<char*> environment;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    environment.push_back(*variable);
  }
  for (std::string& variable : variables) environment.push_back(variable.data());
  environment.push_back(nullptr);
  char* const arguments[] = {program.data(), transport.data(), action.data(), nullptr};

  const std::string output = directory_.Write("output", "");
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, sockets_.far.get(), STDIN_FILENO);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, output.c_str(), O_WRONLY, 0);
  posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
  const int error =
      posix_spawn(&pid_, program.c_str(), &files, nullptr, arguments, environment.data());
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) FailErrno(error, "start the peer");
  sockets_.far.Reset();
}

Peer::~Peer() {
  if (pid_ == 0) return;
  Signal(SIGKILL);
  Wait();
}

void Peer::Signal(int signal) const {
  if (pid_ != 0) kill(pid_, signal);
}

int Peer::Wait() {
  int status = 0;
  waitpid(std::exchange(pid_, 0), &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

std::string Peer::Output() const {
  std::ifstream file(directory_.path() / "output");
  return {std::istreambuf_iterator<char>(file), {}};
}

}  // namespace mtier::test
