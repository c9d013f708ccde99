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

#include "mtier/blocks.h"
#include "mtier/client.h"
#include "mtier/daemon.h"
#include "mtier/dtype.h"
#include "mtier/shares.h"
#include "mtier/transfers.h"
#include "mtier/usage.h"

#endif /* MTIER_MTIER_H_ */
