/* Circular lists whose links lie inside their members. A zeroed link is in no list. */
#pragma once

#include "base/base.h"

typedef struct Link {
    struct Link *previous, *next;
} Link;

#define OWNER(link, type, member) ((type *)((char *)(link) - offsetof(type, member)))

/* The body may take the present link out of the list, but no other. */
#define EACH(link, list)                                                     \
    for (Link *link = (list)->next, *following = link->next; link != (list); \
         link = following, following = link->next)

static inline void list_init(Link *list) { list->previous = list->next = list; }
static inline bool list_is_empty(const Link *list) { return list->next == list; }

static inline void link_before(Link *place, Link *link) {
    *link = (Link){place->previous, place};
    place->previous->next = link;
    place->previous = link;
}

static inline void list_append(Link *list, Link *link) { link_before(list, link); }

/* Does nothing if it is in no list. */
static inline void link_remove(Link *link) {
    if (!link->next) return;
    link->previous->next = link->next;
    link->next->previous = link->previous;
    *link = (Link){0};
}

/* NULL if it is empty. */
static inline Link *list_pop(Link *list) {
    Link *first = list->next;
    if (first == list) return NULL;
    link_remove(first);
    return first;
}
