/* Part of <mtier/mtier.h>: publishing and attaching shares.
 *
 * A share is a sealed block under a name, with a manifest of the tensors in it. To publish one,
 * allocate with MTIER_FOR_SHARE, write the block, and call mtier_publish.
 *
 * A name is 1 to 255 bytes of UTF-8, with no slash, control character, line separator or direction
 * override. Each user has its own; another's share is "USER/NAME", with a user's name or uid. */
#ifndef MTIER_SHARES_H_
#define MTIER_SHARES_H_

/* NOLINTBEGIN(modernize-*): this is C. */
#include "mtier/blocks.h"

#ifdef __cplusplus
extern "C" {
#endif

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

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif /* MTIER_SHARES_H_ */
