/* libmtier: lease memory from mtierd, and move data in and out of it.
 *
 * Every function may be called from any thread, and returns a status; after one that is not
 * MTIER_OK, mtier_last_error() says why. A bank is named by text: its name, its number in decimal,
 * or NULL for the daemon's choice.
 *
 * A struct that starts with `size` may gain fields at its end. Start yours from its _INIT macro;
 * options may also be NULL. In a record from the library, check `size` before reading a field of a
 * later release. Statuses, dtypes and the words for kinds and states may gain values. Each flag
 * belongs to the one call or struct that it stands beside.
 *
 * Blocks outlive a restart of the daemon. Meanwhile a call that needs it waits, until timeout_ms
 * after it went; mtier_describe_daemon and an observer's calls do not.
 *
 * After fork() a client connects afresh on first use. The parent's blocks and transfers give
 * MTIER_INVALID_ARGUMENT in the child, and freeing them there does nothing to the parent. */
#ifndef MTIER_MTIER_H_
#define MTIER_MTIER_H_

/* NOLINTBEGIN(modernize-*): this is C. */
#include <stddef.h>
#include <stdint.h>

#include "mtier/dtype.h"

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

/* ---- Clients ---- */

typedef struct mtier_client mtier_client;

/* The client cannot allocate, publish or attach, and is left out of listings. */
#define MTIER_OBSERVER 0x1U

typedef struct mtier_connect_options {
  uint32_t size;
  uint32_t flags;
  /* NULL: $MTIER_SOCKET, else $XDG_RUNTIME_DIR/mtier/mtierd.sock, then /run/mtier/mtierd.sock. */
  const char* socket;
  /* The label in listings. NULL: $MTIER_JOB. */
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

/* ---- Blocks ---- */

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

/* ---- This client's memory ----
 *
 * Each of these is for one bank, or with NULL for all together. A forked child starts afresh. */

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

/* ---- Transfers ---- */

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

/* ---- Shares ----
 *
 * A share is a sealed block under a name, with a manifest of the tensors in it. To publish one,
 * allocate with MTIER_FOR_SHARE, write the block, and call mtier_publish.
 *
 * A name is 1 to 255 bytes of UTF-8, with no slash, control character, line separator or direction
 * override. Each user has its own; another's share is "USER/NAME", with a user's name or uid. */

/* In a disk or dpu bank, damage spoils this many bytes, aligned. Tensors that start at multiples
 * of it can only be lost one by one. */
#define MTIER_PAGE_BYTES 4096

/* Elements with no gaps. Tied tensors have the same offset. */
typedef struct mtier_tensor {
  uint32_t size;
  uint32_t rank;     /* At most 64. */
  const char* name;  /* UTF-8, and unique. */
  const char* dtype; /* As PyTorch names it: "float32", "bfloat16", "bool". */
  const uint64_t* shape;
  const uint64_t* strides; /* In elements. To mtier_publish, NULL means row-major. */
  uint64_t offset;         /* In the block; a multiple of item_bytes. */
  uint64_t item_bytes;
} mtier_tensor;
#define MTIER_TENSOR_INIT \
  { sizeof(mtier_tensor), 0, NULL, NULL, NULL, NULL, 0, 0 }

/* UTF-8, which may hold NULs. Keys are unique, and those that start with "mtier." are mtier's. */
typedef struct mtier_metadata {
  const char* key;
  size_t key_length;
  const char* value;
  size_t value_length;
} mtier_metadata;

/* At most 32 MiB when encoded, which is about 300,000 tensors, and at most 2^20 entries in all. */
typedef struct mtier_manifest {
  uint32_t size;
  uint32_t tensor_count;
  const mtier_tensor* const* tensors;
  const mtier_metadata* metadata;
  size_t metadata_count;
} mtier_manifest;
#define MTIER_MANIFEST_INIT \
  { sizeof(mtier_manifest), 0, NULL, NULL, 0 }

/* Take the name from an earlier version, whose readers keep it. A block that was allocated with no
 * bank named is first copied to that version's bank, if it is elsewhere; mtier_find_share_bank
 * saves that copy. A version at an agent is only ever replaced by one at the same agent. */
#define MTIER_REPLACE 0x1U
/* Other users may attach it. */
#define MTIER_PUBLIC 0x2U
/* It ends once this client has gone and no reader holds it. */
#define MTIER_TRANSIENT 0x4U

/* Waits for the block's transfers, and names it in one step. Views of it must no longer be in use.
 * The block is gone afterwards. After a failure it may be, and freeing it is safe either way.
 * After MTIER_TIMEOUT, or if no daemon is there, the share may have been published all the same.
 * A block that was allocated before the daemon restarted gives MTIER_UNAVAILABLE, and stays: copy
 * it to a new one. */
mtier_status mtier_publish(mtier_client* client, const char* name, mtier_block block,
                           const mtier_manifest* manifest, uint32_t flags);

/* The same. `version`, unless NULL, is told the new share's. */
mtier_status mtier_publish_versioned(mtier_client* client, const char* name, mtier_block block,
                                     const mtier_manifest* manifest, uint32_t flags,
                                     uint64_t* version);

/* The bank to allocate in, for a block that will replace this share when the user has named no
 * bank. It is the share's bank, or -1 for the daemon's choice, as when there is no such share. */
mtier_status mtier_find_share_bank(mtier_client* client, const char* name, int32_t* bank_id);

/* Readers keep what they hold. */
mtier_status mtier_unpublish(mtier_client* client, const char* name);

typedef struct mtier_share_info {
  uint32_t size;
  uint32_t flags;   /* MTIER_PUBLIC, MTIER_TRANSIENT */
  const char* name; /* As this user would attach it. */
  const char* bank;
  uint64_t size_bytes; /* Of its segment, which is a whole number of pages. */
  uint32_t bank_id;
  uint32_t uid;
  uint32_t readers;
  uint32_t reserved;
  /* Greater for each later version of the name, also across restarts. From 1 to 2^53. */
  uint64_t version;
} mtier_share_info;

typedef struct mtier_share {
  uint32_t size;
  /* Holds this version until it is freed. It can be read, viewed if it has an address, and not
   * written. Writing a host view changes that view alone; a GPU's view must not be written. */
  mtier_block block;
  const mtier_share_info* info;
  /* Checked: every tensor lies in the block, going by its item_bytes. Its dtype is only the
   * publisher's word, so compare that with item_bytes before casting. */
  const mtier_manifest* manifest;
} mtier_share;

typedef struct mtier_attach_options {
  uint32_t size;
  uint32_t flags; /* 0 */
  /* How long to wait for a publisher, before MTIER_TIMEOUT. With 0, MTIER_NOT_FOUND at once. */
  uint64_t wait_ms;
  /* The GPU that will use it, if any. */
  int32_t device;
  uint32_t reserved; /* 0 */
  /* A version up to this one counts as no share, and so is waited past. 0 for any version. */
  uint64_t newer_than;
} mtier_attach_options;
#define MTIER_ATTACH_OPTIONS_INIT \
  { sizeof(mtier_attach_options), 0, 0, MTIER_HOST, 0, 0 }

mtier_status mtier_attach(mtier_client* client, const char* name,
                          const mtier_attach_options* options, const mtier_share** share);

/* Frees the record, and not its block. NULL is allowed. */
void mtier_share_release(const mtier_share* share);

/* ---- Administration: for root, the daemon's own user, and its admin_group ---- */

/* Asks every client for its cached segments of `bank`, or with NULL of all. `freed` may be NULL. */
mtier_status mtier_trim_clients(mtier_client* client, const char* bank, uint64_t* freed);

/* `size` is as in the configuration: "24GiB", "50%". Nothing that is leased is taken away. */
mtier_status mtier_resize_bank(mtier_client* client, const char* bank, const char* size);

/* Has the daemon read its configuration again. If that is wrong, nothing changes. */
mtier_status mtier_reload_daemon(mtier_client* client);

/* ---- The daemon's figures ----
 *
 * Each calls `visit` on the calling thread, with a record that is valid during that visit. Text is
 * UTF-8 as its owner wrote it, and may hold control characters. */

typedef struct mtier_daemon_info {
  uint32_t size;
  uint32_t protocol_version;
  const char* version;
  const char* socket;
  const char* boot_id;
  uint64_t uptime_seconds;
  uint32_t pid;
  uint32_t client_count;
  uint32_t bank_count;
  uint32_t reserved;
} mtier_daemon_info;

typedef struct mtier_bank_info {
  uint32_t size;
  uint32_t id;
  const char* name;
  const char* kind;   /* "gpu", "host", "disk", "dpu" */
  const char* state;  /* "ready", "offline", "retired" */
  const char* detail; /* What it runs on, in words. */
  uint64_t capacity_bytes;
  uint64_t leased_bytes;
  uint64_t available_bytes;
  uint64_t peak_bytes;
  uint64_t reserve_bytes; /* Faulted ahead of need; part of available_bytes. */
  /* Each setting left on auto that fell back: to what, and why. */
  const char* const* fallbacks;
  uint32_t fallback_count;
  int32_t overflow_bank_id; /* -1 for none. */
  /* Moved into it and out of it since the daemon started, as clients have reported. */
  uint64_t written_bytes;
  uint64_t read_bytes;
} mtier_bank_info;

typedef struct mtier_holding {
  uint32_t size;
  uint32_t bank_id;
  uint64_t leased_bytes;
  uint64_t active_bytes;
  /* Moved into the bank and out of it, since the client connected to this run of the daemon. */
  uint64_t written_bytes;
  uint64_t read_bytes;
} mtier_holding;

typedef struct mtier_client_info {
  uint32_t size;
  uint32_t pid; /* 0 for a client outside the daemon's PID namespace. */
  uint32_t uid;
  uint32_t holding_count;
  const mtier_holding* const* holdings;
  const char* job;
  /* With its arguments only for its own user and administrators. */
  const char* command;
  uint64_t id; /* Unique within one run of the daemon. */
} mtier_client_info;

mtier_status mtier_describe_daemon(mtier_client* client,
                                   void (*visit)(const mtier_daemon_info*, void*), void* context);
mtier_status mtier_describe_bank(mtier_client* client, const char* bank,
                                 void (*visit)(const mtier_bank_info*, void*), void* context);
mtier_status mtier_list_banks(mtier_client* client, void (*visit)(const mtier_bank_info*, void*),
                              void* context);
mtier_status mtier_list_clients(mtier_client* client,
                                void (*visit)(const mtier_client_info*, void*), void* context);
/* The shares that this user may see; with a `name`, that one if it exists. */
mtier_status mtier_list_shares(mtier_client* client, const char* name,
                               void (*visit)(const mtier_share_info*, void*), void* context);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif /* MTIER_MTIER_H_ */
