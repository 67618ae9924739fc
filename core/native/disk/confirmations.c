#include "disk/confirmations.h"

#include "base/text.h"

enum { REMEMBERED = 50000, BUCKETS = 1 << 15 };

void confirmations_init(Confirmations *all) {
    all->buckets = allocate_small(BUCKETS * sizeof *all->buckets);
    list_init(&all->by_age);
}

/* Where the confirmation of `key` is linked, or would be. */
static Confirmation **place_of(Confirmations *all, const char *key) {
    Confirmation **place = &all->buckets[hash_bytes(0, key, strlen(key)) % BUCKETS];
    while (*place && strcmp((*place)->key, key)) place = &(*place)->next_in_bucket;
    return place;
}

static void drop_oldest(Confirmations *all) {
    Confirmation *oldest = OWNER(list_pop(&all->by_age), Confirmation, link);
    *place_of(all, oldest->key) = oldest->next_in_bucket;
    all->count--;
    free(oldest->generation);
    free(oldest);
}

void confirmations_free(Confirmations *all) {
    while (all->count) drop_oldest(all);
    free(all->buckets);
}

const Confirmation *confirmation_of(Confirmations *all, const char *key) {
    return *place_of(all, key);
}

void confirm(Confirmations *all, const char *key, const char *generation, double when) {
    Confirmation **place = place_of(all, key), *known = *place;
    if (known && when < known->when) return;
    if (!known) {
        known = *place = allocate_small(sizeof *known + strlen(key) + 1);
        strcpy(known->key, key);
        all->count++;
    }
    free(known->generation);
    known->generation = string_copy(slice_of(generation));
    known->when = when;
    link_remove(&known->link);
    list_append(&all->by_age, &known->link);
    if (all->count > REMEMBERED) drop_oldest(all);
}
