/* The checksums of an extent: a little-endian CRC-32 for each block.
 *
 * The object's version and the block's place go into each, so the right bytes of another place or
 * version do not pass. Any thread may call these functions, which keep none of their arguments.
 */
#pragma once

#include "executor/fetch.h"

uint32_t checksum_seed(Slice name, const char *realm, const Value *version);

/* Add to `sums` those of `bytes`, which lie at `start` in the object. */
void add_checksums(Text *sums, uint32_t seed, int64_t start, Slice bytes);

/* Read `part` of the object into `out`, from a file that holds `held` of it. Gives NULL, or else
 * what is wrong with the file. */
const char *read_checked(int file, Span held, Slice sums, uint32_t seed, Span part, char *out);
