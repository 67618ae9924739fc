#include "executor/cache.h"

#include <math.h>

#include "base/text.h"

enum { FIRST_BUCKETS = 256, ENTRY_OVERHEAD = 400 };

Value *value_new(Presence presence, Slice generation) {
    Value *value = allocate_small(sizeof *value + generation.size + 1);
    value->references = 1;
    value->presence = presence;
    if (generation.size) memcpy(value->generation, generation.data, generation.size);
    return value;
}

Value *value_like(const Value *other) {
    Value *value = value_new(other->presence, slice_of(other->generation));
    value->size = other->size;
    value->mtime_ns = other->mtime_ns;
    value->is_gzipped = other->is_gzipped;
    value->answered = other->answered;
    return value;
}

Value *value_hold(Value *value) {
    if (value) value->references++;
    return value;
}

void value_release(Value *value) {
    if (!value || --value->references) return;
    blob_release(value->blob);
    free(value->decoded);
    free(value);
}

/* All that is known of an object's current version shares a bucket, so that it can be forgotten. */
static uint64_t hash_of(const Name *name) {
    const uint64_t hash = hash_bytes(name->space, name->key, strlen(name->key));
    const uint64_t part[] = {name->pinned, name->start};
    return name->pinned ? hash_bytes(hash, part, sizeof part) : hash;
}

static Entry **bucket_of(const Cache *cache, uint64_t hash) {
    return &cache->buckets[hash & (cache->bucket_count - 1)];
}

static void rehash(Cache *cache, size_t count) {
    Entry **old = cache->buckets;
    const size_t old_count = cache->bucket_count;
    cache->buckets = allocate_small(count * sizeof *old);
    cache->bucket_count = count;
    for (size_t at = 0; at < old_count; at++)
        for (Entry *entry = old[at], *next; entry; entry = next) {
            next = entry->next_in_bucket;
            entry->next_in_bucket = *bucket_of(cache, entry->hash);
            *bucket_of(cache, entry->hash) = entry;
        }
    free(old);
}

Cache *cache_new(int64_t budget) {
    Cache *cache = allocate_small(sizeof *cache);
    cache->budget = cache->limit = budget;
    list_init(&cache->by_use);
    rehash(cache, FIRST_BUCKETS);
    return cache;
}

void cache_free(Cache *cache) {
    for (size_t at = 0; at < cache->bucket_count; at++)
        while (cache->buckets[at]) entry_drop(cache->buckets[at]);
    free(cache->buckets);
    free(cache->pins[0]);
    free(cache->pins[1]);
    free(cache);
}

static Entry *find(Cache *cache, const Name *name, uint64_t hash) {
    for (Entry *entry = *bucket_of(cache, hash); entry; entry = entry->next_in_bucket) {
        const Name *own = &entry->name;
        if (entry->hash == hash && own->start == name->start && own->stop == name->stop &&
            own->decoding == name->decoding && own->pinned == name->pinned &&
            own->space == name->space && !strcmp(own->key, name->key))
            return entry;
    }
    return NULL;
}

Entry *cache_find(Cache *cache, const Name *name) {
    return cache ? find(cache, name, hash_of(name)) : NULL;
}

Entry *cache_add(Cache *cache, const Name *name, double requested) {
    Entry *entry = allocate_small(sizeof *entry + strlen(name->key) + 1);
    entry->name = *name;
    entry->name.key = strcpy(entry->key, name->key);
    entry->requested = requested;
    list_init(&entry->waiters);
    if (!cache) return entry;
    Entry *old = find(cache, name, entry->hash = hash_of(name));
    if (old) entry_drop(old);
    if (++cache->entry_count > cache->bucket_count) rehash(cache, 2 * cache->bucket_count);
    entry->cache = cache;
    entry->next_in_bucket = *bucket_of(cache, entry->hash);
    return *bucket_of(cache, entry->hash) = entry;
}

static int64_t size_of(const Entry *entry) {
    const Blob *blob = entry->value->blob;
    return ENTRY_OVERHEAD + strlen(entry->key) + (entry->value->decoded ? sizeof(View) : 0) +
           (blob && !blob->cache_entries ? blob->size : 0);
}

void entry_drop(Entry *entry) {
    Cache *cache = entry->cache;
    if (!cache) return;
    Entry **place = bucket_of(cache, entry->hash);
    while (*place != entry) place = &(*place)->next_in_bucket;
    *place = entry->next_in_bucket;
    cache->entry_count--;
    entry->cache = NULL;
    if (!entry->value) return;
    if (entry->value->blob) entry->value->blob->cache_entries--;
    cache->used -= size_of(entry);
    link_remove(&entry->link);
    value_release(entry->value);
    free(entry);
}

void entry_settle(Entry *entry, Value *value) {
    Cache *cache = entry->cache;
    link_remove(&entry->link);
    entry->fetch = NULL;
    const bool fits =
        cache && value && (!value->blob || (int64_t)value->blob->size < cache->budget);
    if (!fits || !entry->is_retained) {
        entry_drop(entry);
        value_release(value);
        free(entry);
        return;
    }
    entry->value = value;
    cache->used += size_of(entry);
    if (value->blob) value->blob->cache_entries++;
    entry_touch(entry, monotonic());
    cache_fit(cache);
}

void entry_touch(Entry *entry, double now) {
    entry->used = now;
    link_remove(&entry->link);
    list_append(&entry->cache->by_use, &entry->link);
}

bool cache_evict(Cache *cache, int64_t size, double before) {
    const int64_t used = cache->used;
    EACH(link, &cache->by_use) {
        Entry *entry = OWNER(link, Entry, link);
        if (used - cache->used >= size || entry->used >= before) break;
        entry_drop(entry);
    }
    return cache->used < used;
}

void cache_fit(Cache *cache) { cache_evict(cache, cache->used - cache->limit, INFINITY); }

void cache_forget(Cache *cache, uint64_t space, const char *key) {
    const uint64_t hash = hash_of(&(Name){space, key});
    for (Entry *entry = *bucket_of(cache, hash); entry; entry = entry->next_in_bucket)
        if (entry->hash == hash) entry->requested = NAN;
}

void cache_drop_below(Cache *cache, uint64_t space, const char *key) {
    const size_t size = strlen(key);
    for (size_t at = 0; at < cache->bucket_count; at++)
        for (Entry *entry = cache->buckets[at], *next; entry; entry = next) {
            next = entry->next_in_bucket;
            if (entry->name.space != space || strncmp(entry->key, key, size)) continue;
            if (!size || !entry->key[size] || entry->key[size] == '/') entry_drop(entry);
        }
}

static Pin *pin_slot(Pin *table, uint64_t chunk) {
    size_t at = chunk % PIN_SLOTS;
    while (table[at].chunk && table[at].chunk != chunk) at = (at + 1) % PIN_SLOTS;
    return &table[at];
}

bool cache_pin(Cache *cache, uint64_t chunk, uint64_t version) {
    if (!cache->pins[0] || cache->pin_count == PIN_SLOTS / 2) {
        free(cache->pins[1]);
        cache->pins[1] = cache->pins[0];
        cache->pins[0] = allocate_small(PIN_SLOTS * sizeof(Pin));
        cache->pin_count = 0;
    }
    chunk += !chunk;
    Pin *pin = pin_slot(cache->pins[0], chunk);
    if (!pin->chunk) {
        const Pin *older = cache->pins[1] ? pin_slot(cache->pins[1], chunk) : pin;
        *pin = older->chunk ? *older : (Pin){chunk, version};
        cache->pin_count++;
    }
    return pin->version == version;
}
