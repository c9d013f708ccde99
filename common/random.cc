#include "common/random.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "common/failure.h"

namespace mtier {

std::string RandomBytes(size_t count) {
  std::string bytes(count, '\0');
  if (getentropy(bytes.data(), count) != 0) FailErrno(errno, "get random bytes");
  return bytes;
}

uint64_t RandomId() {
  uint64_t id = 0;
  while (id == 0) std::memcpy(&id, RandomBytes(sizeof id).data(), sizeof id);
  return id;
}

}  // namespace mtier
