#include "common/random.h"

#include <sys/random.h>

#include <cerrno>
#include <cstring>

#include "common/failure.h"

namespace mtier {

std::string RandomBytes(size_t count) {
  std::string bytes(count, '\0');
  for (size_t done = 0; done < count;) {
    const ssize_t got = getrandom(bytes.data() + done, count - done, 0);
    if (got < 0 && errno != EINTR) FailErrno(errno, "get random bytes");
    if (got > 0) done += got;
  }
  return bytes;
}

uint64_t RandomId() {
  uint64_t id = 0;
  while (id == 0) std::memcpy(&id, RandomBytes(sizeof id).data(), sizeof id);
  return id;
}

}  // namespace mtier
