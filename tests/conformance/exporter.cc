// The offer is one packet, with its descriptor attached if it has one.
#include "tests/conformance/exporter.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>

#include "tests/conformance/support.h"

namespace conformance {
namespace {

struct Packet {
  explicit Packet(Offer& offer) : data{&offer, sizeof offer} {
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    header.msg_control = control;
    header.msg_controllen = sizeof control;
  }

  iovec data;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header{};
};

void Send(int socket, Offer offer) {
  Packet packet(offer);
  if (offer.fd >= 0) {
    cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof offer.fd);
    std::memcpy(CMSG_DATA(rights), &offer.fd, sizeof offer.fd);
  } else {
    packet.header.msg_controllen = 0;
  }
  REQUIRE(sendmsg(socket, &packet.header, 0) > 0);
}

bool Receive(int socket, Offer& offer) {
  Packet packet(offer);
  if (recvmsg(socket, &packet.header, 0) <= 0) return false;
  offer.fd = -1;
  if (cmsghdr* rights = CMSG_FIRSTHDR(&packet.header)) {
    std::memcpy(&offer.fd, CMSG_DATA(rights), sizeof offer.fd);
  }
  return true;
}

[[noreturn]] void Serve(int socket, const std::function<Offer()>& make) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    Send(socket, make());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "exporter: %s\n", error.what());
    std::_Exit(1);
  }
  for (;;) pause();
}

}  // namespace

Exporter::Exporter(const std::function<Offer()>& make) {
  int ends[2];
  REQUIRE(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
  pid_ = fork();
  if (pid_ == 0) Serve(ends[1], make);
  close(ends[1]);
  const bool exporter_made_an_offer = pid_ > 0 && Receive(ends[0], offer_);
  close(ends[0]);
  if (!exporter_made_an_offer) Kill();
  REQUIRE(exporter_made_an_offer);
}

void Exporter::Kill() {
  if (pid_ <= 0) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
  pid_ = 0;
}

}  // namespace conformance
