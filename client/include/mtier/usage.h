/* Part of <mtier/mtier.h>: this client's use of memory, and its limits.
 *
 * Each of these is for one bank, or with NULL for all together. A forked child starts afresh. */
#ifndef MTIER_USAGE_H_
#define MTIER_USAGE_H_

/* NOLINTBEGIN(modernize-*): this is C. */
#include "mtier/client.h"

#ifdef __cplusplus
extern "C" {
#endif

#define MTIER_NO_LIMIT ((uint64_t)1 << 50)

typedef struct mtier_usage {
  uint32_t size;
  uint32_t reserved;
  uint64_t active_bytes; /* Of live blocks, as they were asked for. */
  uint64_t leased_bytes; /* Of the segments that hold them, and of cached ones. */
  uint64_t leases_taken; /* Ever. */
  uint64_t peak_bytes;   /* The most that were active. */
  uint64_t cached_bytes; /* Of segments that hold nothing. */
  uint64_t wired_bytes;  /* Of host segments that are page-locked for a GPU. */
  uint64_t memory_limit;
  uint64_t cache_limit;
  uint64_t wired_limit;
} mtier_usage;
#define MTIER_USAGE_INIT \
  { sizeof(mtier_usage), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0 }

mtier_status mtier_get_usage(mtier_client* client, const char* bank, mtier_usage* usage);

/* Lowers peak_bytes to active_bytes. With NULL, for each bank too. */
mtier_status mtier_reset_peak(mtier_client* client, const char* bank);

/* Gives the daemon every cached segment, and waits up to timeout_ms for its answer. */
mtier_status mtier_trim(mtier_client* client, const char* bank);

/* No limit takes away what is in use. */
typedef enum mtier_limit {
  /* Of active_bytes. Past it, mtier_allocate gives MTIER_OUT_OF_MEMORY. */
  MTIER_MEMORY_LIMIT = 1,
  /* Of cached_bytes; 0 turns the cache off. Past it, mtier_free gives segments back. */
  MTIER_CACHE_LIMIT = 2,
  /* Of wired_bytes. Past it, a GPU's transfer goes through the driver's own staging, which is
   * slower and waits for its streams in the call, and a GPU's view gives MTIER_OUT_OF_MEMORY. It
   * starts at the recommended working set, and a higher one is refused. */
  MTIER_WIRED_LIMIT = 3
} mtier_limit;

/* `before` may be NULL. */
mtier_status mtier_set_limit(mtier_client* client, const char* bank, mtier_limit limit,
                             uint64_t bytes, uint64_t* before);

/* Tells the daemon now how many bytes have moved, which it otherwise hears within a second and at
 * mtier_disconnect. For a program that exits without that. Never waits. */
mtier_status mtier_report_usage(mtier_client* client);

/* The machine's. */
uint64_t mtier_physical_memory(void);

/* The most host memory that one process should page-lock: nine tenths of the machine's. */
uint64_t mtier_recommended_working_set(void);

typedef struct mtier_device_info {
  uint32_t size;
  uint32_t reserved;
  uint64_t memory_bytes;
  char name[256];
  char uuid[64]; /* As nvidia-smi -L prints it. */
} mtier_device_info;
#define MTIER_DEVICE_INFO_INIT                  \
  {                                             \
    sizeof(mtier_device_info), 0, 0, {0}, { 0 } \
  }

/* MTIER_UNSUPPORTED where there is no GPU. */
mtier_status mtier_describe_device(int32_t device, mtier_device_info* info);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif /* MTIER_USAGE_H_ */
