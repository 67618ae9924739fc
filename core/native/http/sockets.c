#include "http/sockets.h"

#include <unistd.h>

#include "base/text.h"
#include "base/threads.h"

static Text is_open; /* A flag for each descriptor. Locked. */

static void mark(curl_socket_t descriptor, bool flag) {
    pthread_mutex_lock(&shared_lock);
    while (is_open.size <= (size_t)descriptor) text_add(&is_open, "", 1);
    is_open.data[descriptor] = flag;
    pthread_mutex_unlock(&shared_lock);
}

static curl_socket_t open_socket(void *nothing, curlsocktype purpose, struct curl_sockaddr *to) {
    const curl_socket_t descriptor = socket(to->family, to->socktype | SOCK_CLOEXEC, to->protocol);
    if (descriptor != CURL_SOCKET_BAD) mark(descriptor, true);
    return descriptor;
}

static int close_socket(void *nothing, curl_socket_t descriptor) {
    if (descriptor != CURL_SOCKET_BAD) mark(descriptor, false);
    return close(descriptor);
}

void sockets_track(CURL *handle) {
    curl_easy_setopt(handle, CURLOPT_OPENSOCKETFUNCTION, open_socket);
    curl_easy_setopt(handle, CURLOPT_CLOSESOCKETFUNCTION, close_socket);
}

void sockets_close_inherited(void) {
    for (size_t descriptor = 0; descriptor < is_open.size; descriptor++)
        if (is_open.data[descriptor]) close(descriptor);
    text_clear(&is_open);
}
