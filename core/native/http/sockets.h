/* The sockets that libcurl has open, so that no other process keeps them.
 *
 * While a child holds a copy, closing one does not end its connection, and the server goes on
 * sending a reply that was cancelled.
 */
#pragma once

#include <curl/curl.h>

/* Have `handle` open and close its sockets here. It must then be used without the lock. */
void sockets_track(CURL *handle);
/* In a forked child. Closing them through libcurl would end the parent's TLS sessions. */
void sockets_close_inherited(void);
