#include "client/ctl/input_file.h"

#include <fcntl.h>

#include <cerrno>

#include "common/failure.h"
#include "common/text.h"

namespace mtier::ctl {

InputFile::InputFile(std::string path) : path_(std::move(path)) {
  // O_NONBLOCK, or opening a FIFO would wait for its writer.
  fd_.Reset(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK));
  const int error = fd_ && fstat(fd_.get(), &opened_) == 0 ? 0 : errno;
  if (error != 0) FailErrno(error, "open " + Quote(path_));
  if (!S_ISREG(opened_.st_mode)) {
    Fail(Code::kInvalidArgument, "cannot push {}: it is not a regular file. {}", Quote(path_),
         S_ISDIR(opened_.st_mode) ? "Name one file in it" : "Save its bytes to a file first");
  }
  fcntl(fd_.get(), F_SETFL, 0);
  posix_fadvise(fd_.get(), 0, 0, POSIX_FADV_SEQUENTIAL);
}

void InputFile::Read(uint64_t offset, void* to, uint64_t length) const {
  for (uint64_t done = 0; done < length;) {
    const ssize_t got = pread(fd_.get(), static_cast<char*>(to) + done, length - done,
                              static_cast<off_t>(offset + done));
    if (got == 0) FailChanged("shrank");
    if (got > 0) {
      done += got;
    } else if (const int error = errno; error != EINTR) {
      FailErrno(error, "read " + Quote(path_));
    }
  }
}

void InputFile::CheckUnchanged() const {
  // Its size is not enough to go by: a file in /proc is longer than it says.
  char byte = 0;
  if (pread(fd_.get(), &byte, 1, opened_.st_size) > 0) FailChanged("grew");
  struct stat now {};
  if (const int error = fstat(fd_.get(), &now) == 0 ? 0 : errno) {
    FailErrno(error, "read " + Quote(path_));
  }
  if (now.st_size != opened_.st_size || now.st_mtim.tv_sec != opened_.st_mtim.tv_sec ||
      now.st_mtim.tv_nsec != opened_.st_mtim.tv_nsec) {
    FailChanged("changed");
  }
}

void InputFile::FailChanged(const char* how) const {
  Fail(Code::kDataLoss,
       "cannot push {}: it {} while it was read, so nothing was published. "
       "Try again once its writer has finished",
       Quote(path_), how);
}

}  // namespace mtier::ctl
