/* libmtier_kernels: elementwise CUDA kernels, compiled by NVRTC, that keep each SM to its own side
 * of the L2 cache. It needs neither libmtier nor a daemon, and follows the conventions of
 * <mtier/mtier.h>. docs/kernels.md says what a kernel's text holds. */
#ifndef MTIER_KERNELS_H_
#define MTIER_KERNELS_H_

#include "mtier/mtier.h"

/* NOLINTBEGIN(modernize-*): this is C. */
#ifdef __cplusplus
extern "C" {
#endif

/* As mtier_last_error, for the functions here. */
const char* mtier_kernels_last_error(void);

/* Below 2^48, and valid for the life of the process. */
typedef uint64_t mtier_kernel;

/* One input to one output of the same type, which may be any. */
#define MTIER_COPY_KERNEL 0

/* Compiles at most 1 MiB of text, or finds it in the cache. The same text gives the same id. Bad
 * text is MTIER_INVALID_ARGUMENT, with NVRTC's log as the message.
 *
 * `architecture` is as 90 for sm_90. With 0 it is the first GPU's, or 90 where there is none. A
 * launch on another kind of GPU compiles it again. */
mtier_status mtier_create_kernel(const char* source, uint32_t architecture, mtier_kernel* kernel);

/* Elements with no gaps. */
typedef struct mtier_operand {
  void* pointer;
  uint64_t length; /* In elements. */
  uint32_t dtype;  /* An mtier_dtype. Where the kernel's is MTIER_OPAQUE, any of that size. */
  uint32_t item_bytes;
} mtier_operand;

/* For measuring: each SM takes the other side's memory. */
#define MTIER_WRONG_SIDE 0x1U

typedef struct mtier_launch {
  uint32_t size;
  uint32_t flags;
  mtier_stream stream;
  const mtier_operand* outputs;
  const mtier_operand* inputs;
  uint32_t output_count;
  uint32_t input_count;
  void* sideband;
  uint64_t sideband_bytes;
  int64_t sideband_value;
  /* Groups of 256 threads in a block, up to 4. 0 chooses. */
  uint32_t parallel_chunks;
  /* Use at most twice this many SMs. 0 uses all. */
  uint32_t forced_sm_per_side;
} mtier_launch;
#define MTIER_LAUNCH_INIT \
  { sizeof(mtier_launch), 0, {NULL, 0}, NULL, NULL, 0, 0, NULL, 0, 0, 0, 0 }

/* Checks the operands, and queues the kernel. The stream's GPU must be able to reach them all. */
mtier_status mtier_launch_kernel(mtier_kernel kernel, const mtier_launch* launch);

/* Queues the cast of a transfer whose options name these two types, in either direction. A `count`
 * of 0 only makes its kernel ready. */
mtier_status mtier_launch_cast(void* to, mtier_dtype to_dtype, const void* from,
                               mtier_dtype from_dtype, uint64_t count, uint32_t forced_sm_per_side,
                               const mtier_stream* stream);

#define MTIER_MAX_SMS 512

typedef struct mtier_sides_info {
  uint32_t size;
  uint32_t sm_count;
  /* Within a 2 MiB page, an offset's side changes with the parity of these bits. */
  uint32_t mask;
  uint32_t reserved;
  /* Why only the plain kernel is used, and the mask and every side are 0; else NULL. It is valid
   * for the life of the process. */
  const char* unclear;
  uint8_t sm_sides[MTIER_MAX_SMS];
} mtier_sides_info;
#define MTIER_SIDES_INFO_INIT                      \
  {                                                \
    sizeof(mtier_sides_info), 0, 0, 0, NULL, { 0 } \
  }

/* The first call for a GPU probes it, and keeps 2 MiB of its memory. */
mtier_status mtier_describe_sides(int32_t device, mtier_sides_info* info);

/* Finds the side of each 2 MiB page of writable memory on `device`, which may be in use. Launches
 * on other memory use the plain kernel. libmtier's allocator calls both for its segments. */
mtier_status mtier_probe_pages(int32_t device, void* address, uint64_t bytes);
void mtier_forget_pages(int32_t device, void* address);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif /* MTIER_KERNELS_H_ */
