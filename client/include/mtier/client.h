/* Part of <mtier/mtier.h>: statuses, devices and connections. */
#ifndef MTIER_CLIENT_H_
#define MTIER_CLIENT_H_

/* NOLINTBEGIN(modernize-*): this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum mtier_status {
  MTIER_OK = 0,
  MTIER_INVALID_ARGUMENT = 3,
  MTIER_TIMEOUT = 4,
  MTIER_NOT_FOUND = 5,
  MTIER_ALREADY_EXISTS = 6,
  MTIER_PERMISSION = 7,
  MTIER_OUT_OF_MEMORY = 8,
  /* This build, driver, GPU or daemon cannot do what was asked. */
  MTIER_UNSUPPORTED = 9,
  MTIER_INTERNAL = 13,
  /* No daemon answers, or an agent has not for its grace period. */
  MTIER_UNAVAILABLE = 14,
  MTIER_DATA_LOSS = 15,
  /* Only where MTIER_NO_WAIT was given. */
  MTIER_WOULD_BLOCK = 100
} mtier_status;

/* The cause of this thread's last failure, and the remedy, in UTF-8. Valid until its next call. */
const char* mtier_last_error(void);

const char* mtier_version(void);

/* Reads "4096", "512MiB", "1.5 G" or "4gb". */
mtier_status mtier_parse_size(const char* text, uint64_t* bytes);

/* A device is a CUDA ordinal of this process, or this. */
#define MTIER_HOST (-1)

typedef struct mtier_stream {
  void* handle; /* A cudaStream_t or CUstream; NULL is the device's default stream. */
  int32_t device;
} mtier_stream;

typedef struct mtier_client mtier_client;

/* The client cannot allocate, publish or attach, and is left out of listings. */
#define MTIER_OBSERVER 0x1U

typedef struct mtier_connect_options {
  uint32_t size;
  uint32_t flags;
  /* NULL: $MTIER_SOCKET, else $XDG_RUNTIME_DIR/mtier/mtierd.sock, then /run/mtier/mtierd.sock. */
  const char* socket;
  /* The label in listings. NULL: $MTIER_JOB, or else $SLURM_JOB_ID. */
  const char* job;
  /* How long to wait for the daemon's answers. 0: $MTIER_TIMEOUT seconds, else 30. */
  uint64_t timeout_ms;
} mtier_connect_options;
#define MTIER_CONNECT_OPTIONS_INIT \
  { sizeof(mtier_connect_options), 0, NULL, NULL, 0 }

mtier_status mtier_connect(const mtier_connect_options* options, mtier_client** client);

/* Frees the client and all its blocks, without waiting: transfers under way still finish, and
 * their handles stay valid. A block whose view queued kernels use must first be freed after their
 * streams. No other call on the client may be running. NULL is allowed. */
void mtier_disconnect(mtier_client* client);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif /* MTIER_CLIENT_H_ */
