/* Part of <mtier/mtier.h>: administering the daemon, and reading its figures. */
#ifndef MTIER_DAEMON_H_
#define MTIER_DAEMON_H_

/* NOLINTBEGIN(modernize-*): this is C. */
#include "mtier/shares.h"

#ifdef __cplusplus
extern "C" {
#endif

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

#endif /* MTIER_DAEMON_H_ */
