/* The attempts of a fetch over HTTP. A reply that is cut off is resumed where it ended.
 *
 * Only the usual replies are understood here. Any other goes to the backend, in Python, which
 * knows what it means. These functions need the lock.
 */
#pragma once

#include "executor/fetch.h"

typedef struct Download Download;

void download_start(Fetch *fetch, double pause);
/* Its fetch has ended. It is freed now, or once its transfer has been cancelled. */
void download_detach(Download *download);

/* The reply that is to be explained. It lasts until the call is answered. */
typedef struct {
    const Transfer *transfer;
    const Route *route;
    Slice body;
} OddReply;

OddReply download_reply(const Download *download);
/* Python has found that a reply which came by a redirect is the object. */
void download_accept(Download *download);
