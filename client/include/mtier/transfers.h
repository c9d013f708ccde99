/* Part of <mtier/mtier.h>: copies into and out of blocks. */
#ifndef MTIER_TRANSFERS_H_
#define MTIER_TRANSFERS_H_

/* NOLINTBEGIN(modernize-*): this is C. */
#include "mtier/blocks.h"
#include "mtier/dtype.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NULL stands for a transfer that has already succeeded, and is allowed wherever one is taken. */
typedef struct mtier_transfer mtier_transfer;

/* One copy. The copies of a batch have no order, so none may write what another reads or writes. */
typedef struct mtier_span {
  mtier_block block;
  uint64_t offset;
  void* pointer;
  uint64_t length;
} mtier_span;

/* The caller is about to wait, so host memory may be copied on its thread before the call returns,
 * which is faster. The call still never waits for a stream or another transfer. */
#define MTIER_INLINE 0x1U

typedef struct mtier_transfer_options {
  uint32_t size;
  uint32_t flags;
  /* The transfer follows the work now on these. With none, a GPU's follows its default stream. */
  const mtier_stream* streams;
  uint32_t stream_count;
  /* Where the spans' pointers point. */
  int32_t device;
  /* To cast while copying: the floating mtier_dtype at the pointers, and a narrower one in the
   * blocks. A span's offset and length still count the block's bytes. On a GPU this needs NVRTC. */
  uint32_t dtype;
  uint32_t stored_dtype;
} mtier_transfer_options;
#define MTIER_TRANSFER_OPTIONS_INIT \
  { sizeof(mtier_transfer_options), 0, NULL, 0, MTIER_HOST, MTIER_OPAQUE, MTIER_OPAQUE }

/* Copy into blocks, and out of them. A transfer follows every earlier one on any of its blocks.
 *
 * With `transfer` NULL the call returns when the copies are done. Otherwise it returns at once,
 * with NULL if it has already made a small copy of host memory, and the memory at the pointers must
 * stay, unchanged by others, until the transfer has ended. (A GPU's transfer to or from a host or
 * gpu bank does wait in the call for an unfinished one of the same blocks that the host carries
 * out: one of host memory, or one with a disk or dpu block.)
 *
 * Data in a disk or dpu bank is checked as it is read, and damage gives MTIER_DATA_LOSS. After a
 * failed read, what is at the pointers is undefined.
 *
 * A failed call leaves nothing under way. After a write has failed, reading its blocks or writing
 * part of one gives MTIER_DATA_LOSS, until one span writes the whole block again. */
mtier_status mtier_write(mtier_client* client, const mtier_span* spans, size_t count,
                         const mtier_transfer_options* options, mtier_transfer** transfer);
mtier_status mtier_read(mtier_client* client, const mtier_span* spans, size_t count,
                        const mtier_transfer_options* options, mtier_transfer** transfer);

#define MTIER_FOREVER (-1)

/* The transfer's final status, as often as it is asked for; or MTIER_TIMEOUT, and then the
 * transfer is still under way. A time-out of 0, or below MTIER_FOREVER, only looks. */
mtier_status mtier_transfer_wait(mtier_transfer* transfer, int64_t timeout_us);

/* Calls `callback` once, with the transfer's final status, even if the handle is released or the
 * client disconnected first. That is on a thread of the library's, where mtier_last_error() gives a
 * failure's cause, or in this call if the transfer is known to have ended. A wait for the transfer
 * may return first. The callback holds up other transfers, so it must not block: of these functions
 * it may call only mtier_last_error and mtier_transfer_release. A forked child gets no callback of
 * its parent's. If this call fails, there is none. */
mtier_status mtier_transfer_then(mtier_transfer* transfer,
                                 void (*callback)(void* argument, mtier_status status),
                                 void* argument);

/* Work put on `stream` from now on follows the transfer. The host waits here, unless the transfer
 * is a GPU's and all its blocks have addresses. */
mtier_status mtier_transfer_precede(mtier_transfer* transfer, const mtier_stream* stream);

/* The stream that carries the transfer out, for an allocator that frees in stream order. It lasts
 * as long as the process. If the host carries the transfer out, its device is MTIER_HOST. */
mtier_status mtier_transfer_stream(mtier_transfer* transfer, mtier_stream* stream);

/* A transfer of nothing, which ends with the work now on every stream of `stream`'s GPU. Before
 * CUDA 12.5 the host carries it out. It would spoil any capture of a CUDA graph on that GPU, so it
 * gives MTIER_UNSUPPORTED if `stream` is being captured, or a capture has been noted. */
mtier_status mtier_fence_device(const mtier_stream* stream, mtier_transfer** transfer);

/* Call it with 1 before a capture begins, and with 0 once that has ended, since the driver cannot
 * be asked about every stream. Only mtier_fence_device and a pool's `release` need it. */
mtier_status mtier_note_capture(int begins);

/* Frees the handle. The transfer goes on. */
void mtier_transfer_release(mtier_transfer* transfer);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif /* MTIER_TRANSFERS_H_ */
