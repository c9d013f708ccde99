/* Part of <mtier/mtier.h>: allocating and freeing blocks. */
#ifndef MTIER_BLOCKS_H_
#define MTIER_BLOCKS_H_

/* NOLINTBEGIN(modernize-*): this is C. */
#include "mtier/client.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Never 0. An id that was freed, or is another client's, is refused. */
typedef uint64_t mtier_block;

/* Give MTIER_WOULD_BLOCK instead of asking the daemon. */
#define MTIER_NO_WAIT 0x1U
/* The block is to become a share, and gets a segment of its own. Like an attached share's, it
 * counts only towards wired_bytes and the wired limit. From a disk or dpu bank it overflows only to
 * a bank of the same kind. To lay a block out anew after it has overflowed, ask for the same bank
 * as before, and not for the one that it went to: a private daemon must keep a share that was asked
 * for on disk, and refuses it if it cannot. */
#define MTIER_FOR_SHARE 0x2U
/* The block must have an address, so disk and dpu banks are passed over. Naming one gives
 * MTIER_UNSUPPORTED. */
#define MTIER_ADDRESSABLE 0x4U

typedef struct mtier_allocate_options {
  uint32_t size;
  uint32_t flags;
  /* Where the data will come from. The daemon passes over banks that this GPU cannot reach. */
  int32_t device;
  uint32_t reserved; /* 0 */
} mtier_allocate_options;
#define MTIER_ALLOCATE_OPTIONS_INIT \
  { sizeof(mtier_allocate_options), 0, MTIER_HOST, 0 }

/* A block in `bank`, or in a bank that it overflows to; `bank_id`, unless NULL, is told which. It
 * is aligned to 256 bytes, and may hold what this client stored earlier, never what another did.
 * Makes no system call when the cache has room. */
mtier_status mtier_allocate(mtier_client* client, const char* bank, uint64_t bytes,
                            const mtier_allocate_options* options, mtier_block* block,
                            uint32_t* bank_id);

/* A block for each of `count` sizes, or on failure none. `bank_ids` may be NULL. */
mtier_status mtier_allocate_many(mtier_client* client, const char* bank, const uint64_t* sizes,
                                 size_t count, const mtier_allocate_options* options,
                                 mtier_block* blocks, uint32_t* bank_ids);

/* Waits for no transfer, daemon or agent. The memory is used again only after the block's
 * transfers, and after the work now on each of `streams`: name those whose kernels use a view of
 * the block. On failure the block stays. If a segment is given up, the daemon hears a moment later,
 * and before this client's next request. */
mtier_status mtier_free(mtier_client* client, mtier_block block, const mtier_stream* streams,
                        size_t stream_count);

/* mtier_free for each, with no streams. If one is refused, the others are freed all the same. */
mtier_status mtier_free_many(mtier_client* client, const mtier_block* blocks, size_t count);

typedef struct mtier_block_info {
  uint32_t size;
  uint32_t bank_id;
  uint64_t bytes;
  /* Valid in this process; NULL in a disk or dpu bank. To use it, call mtier_block_view. */
  void* address;
  /* Whose address that is: the bank's GPU if this process sees it, else the GPU that mapped it. */
  int32_t device;
  uint32_t reserved;
} mtier_block_info;
#define MTIER_BLOCK_INFO_INIT \
  { sizeof(mtier_block_info), 0, 0, NULL, 0, 0 }

mtier_status mtier_block_describe(mtier_client* client, mtier_block block, mtier_block_info* info);

/* An address at which `device` can read and write the block until it is freed. Ordering those
 * accesses with the block's transfers is up to you. A forked child can read a host view, and its
 * writes stay its own. */
mtier_status mtier_block_view(mtier_client* client, mtier_block block, int32_t device,
                              void** address);

/* Makes sure that the cache has room for `bytes` in `bank` itself, ready for `options->device`.
 * The daemon may still ask for it back. More than the cache limit is MTIER_OUT_OF_MEMORY. It takes
 * no flags. */
mtier_status mtier_reserve(mtier_client* client, const char* bank, uint64_t bytes,
                           const mtier_allocate_options* options);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif /* MTIER_BLOCKS_H_ */
