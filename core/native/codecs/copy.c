/* Copying a chunk into a slab: many short rows, each to memory that is in no cache.
 *
 * NumPy waits for each row's cache lines in turn. Here whole lines are written without being read,
 * and the others are asked for some rows ahead.
 */
#include "codecs/delivery.h"
#include "codecs/vectors.h"

enum { AHEAD = 16, VECTOR = 16, TILE_ROWS = 64, TILE_BYTES = 256 };

/* Rows of `size` bytes, over all of `axes`. */
INLINE void copy_rows_of(
    char *to, const char *from, const Axis *axes, int rank, size_t size, bool streams
) {
    const Axis rows = axes[rank - 1];
    const int64_t lead = LESSER(rows.count, AHEAD);
    const size_t fetched = LESSER(size, 8 * LINE); /* The processor then sees the pattern. */
    Cursor at, next;
    start_walk(&at, rank - 1);
    start_walk(&next, rank - 1);
    do {
        advance(&next, axes, rank - 1);
        char *target = to + at.to, *coming = target + lead * rows.to;
        const char *source = from + at.from;
        for (int64_t left = rows.count; left; left--) {
            if (left == lead) coming = to + next.to;
            if (streams) {
                stream_bytes(target, source, size);
            } else {
                for (size_t byte = 0; byte < fetched; byte += LINE)
                    __builtin_prefetch(coming + byte, 1);
                __builtin_prefetch(coming + fetched - 1, 1);
                copy_bytes(target, source, size);
            }
            target += rows.to, coming += rows.to, source += rows.from;
        }
    } while (advance(&at, axes, rank - 1));
}

WIDE_VECTORS
static void copy_rows(
    char *to, const char *from, const Axis *axes, int rank, size_t size, bool streams
) {
    if (streams && is_worth_streaming(to, axes[rank - 1].to, size))
        copy_rows_of(to, from, axes, rank, size, true);
    else if (size == 32) copy_rows_of(to, from, axes, rank, 32, false);
    else if (size == 64) copy_rows_of(to, from, axes, rank, 64, false);
    else copy_rows_of(to, from, axes, rank, size, false);
}

/* The other way, from a slab into a chunk: here it is the source that is in no cache. */
WIDE_VECTORS
static void gather_rows(char *to, const char *from, const Axis *axes, int rank, size_t size) {
    const Axis rows = axes[rank - 1];
    const int64_t lead = LESSER(rows.count, AHEAD);
    const size_t fetched = LESSER(size, 8 * LINE);
    Cursor at, next;
    start_walk(&at, rank - 1);
    start_walk(&next, rank - 1);
    do {
        advance(&next, axes, rank - 1);
        char *target = to + at.to;
        const char *source = from + at.from, *coming = source + lead * rows.from;
        for (int64_t left = rows.count; left; left--) {
            if (left == lead) coming = from + next.from;
            for (size_t byte = 0; byte < fetched; byte += LINE)
                __builtin_prefetch(coming + byte, 0, 2);
            __builtin_prefetch(coming + fetched - 1, 0, 2);
            if (size > 2 * LINE) memcpy(target, source, size);
            else copy_bytes(target, source, size);
            target += rows.to, coming += rows.from, source += rows.from;
        }
    } while (advance(&at, axes, rank - 1));
}

INLINE void copy_each_of(char *to, const char *from, Axis along, size_t size) {
    for (int64_t at = 0; at < along.count; at++)
        memcpy(to + at * along.to, from + at * along.from, size);
}

/* Elements one by one. */
static void copy_each(char *to, const char *from, Axis along, size_t size) {
    switch (size) {
    case 1: copy_each_of(to, from, along, 1); break;
    case 2: copy_each_of(to, from, along, 2); break;
    case 3: copy_each_of(to, from, along, 3); break;
    case 4: copy_each_of(to, from, along, 4); break;
    case 8: copy_each_of(to, from, along, 8); break;
    default: copy_each_of(to, from, along, size);
    }
}

typedef uint8_t Vector __attribute__((vector_size(VECTOR)));

/* Which byte of two vectors comes at `at` when elements of `size` from one `half` of each take
 * turns. Every processor with vectors has an instruction for this. */
#define PICK(at, size, half) \
    ((at) / size % 2 * VECTOR + half * VECTOR / 2 + (at) / size / 2 * size + (at) % size)
#define PICK4(at, ...)                                                           \
    PICK(at, __VA_ARGS__), PICK(at + 1, __VA_ARGS__), PICK(at + 2, __VA_ARGS__), \
        PICK(at + 3, __VA_ARGS__)
#define PICKS(...) \
    PICK4(0, __VA_ARGS__), PICK4(4, __VA_ARGS__), PICK4(8, __VA_ARGS__), PICK4(12, __VA_ARGS__)
#ifdef __clang__
#define ZIP(a, b, ...) __builtin_shufflevector(a, b, PICKS(__VA_ARGS__))
#else
#define ZIP(a, b, ...) __builtin_shuffle(a, b, (Vector){PICKS(__VA_ARGS__)})
#endif
#define ZIP_ANY(a, b, size, half)     \
    (size == 1   ? ZIP(a, b, 1, half) \
     : size == 2 ? ZIP(a, b, 2, half) \
     : size == 4 ? ZIP(a, b, 4, half) \
                 : ZIP(a, b, 8, half))

/* A square whose rows are one vector each. */
INLINE void transpose_square(char *to, const char *from, int64_t stride, int size) {
    const int side = VECTOR / size;
    Vector rows[VECTOR], zipped[VECTOR];
#pragma GCC unroll 16
    for (int row = 0; row < side; row++) memcpy(&rows[row], from + row * stride, VECTOR);
#pragma GCC unroll 4
    for (int round = 1; round < side; round *= 2) {
#pragma GCC unroll 8
        for (int row = 0; row < side / 2; row++) {
            zipped[2 * row] = ZIP_ANY(rows[row], rows[row + side / 2], size, 0);
            zipped[2 * row + 1] = ZIP_ANY(rows[row], rows[row + side / 2], size, 1);
        }
#pragma GCC unroll 16
        for (int row = 0; row < side; row++) rows[row] = zipped[row];
    }
#pragma GCC unroll 16
    for (int row = 0; row < side; row++) memcpy(to + row * TILE_BYTES, &rows[row], VECTOR);
}

/* Squares overlap at the edges, so that none is partial. */
INLINE void fill_tile_of(
    char *tile, const char *from, int64_t stride, int64_t rows, int64_t columns, int size
) {
    const int side = VECTOR / size;
    for (int64_t column = 0; column < columns; column += side) {
        const int64_t x = LESSER(column, columns - side);
        for (int64_t row = 0; row < rows; row += side) {
            const int64_t y = LESSER(row, rows - side);
            transpose_square(
                tile + y * TILE_BYTES + x * size, from + x * stride + y * size, stride, size
            );
        }
    }
}

WIDE_VECTORS
static void fill_tile(char *tile, const char *from, Axis rows, Axis columns, size_t size) {
    const bool has_squares =
        rows.from == (int64_t)size && LESSER(rows.count, columns.count) * size >= VECTOR;
    switch (has_squares ? size : 0) {
    case 1: fill_tile_of(tile, from, columns.from, rows.count, columns.count, 1); break;
    case 2: fill_tile_of(tile, from, columns.from, rows.count, columns.count, 2); break;
    case 4: fill_tile_of(tile, from, columns.from, rows.count, columns.count, 4); break;
    case 8: fill_tile_of(tile, from, columns.from, rows.count, columns.count, 8); break;
    default:
        for (int64_t at = 0; at < columns.count; at++)
            copy_each(
                tile + at * size, from + at * columns.from,
                (Axis){rows.count, rows.from, TILE_BYTES}, size
            );
    }
}

/* The source lies along `rows` and the destination along `columns`. Each tile is turned in the L1
 * cache, so that both are used a whole line at a time. */
static void transpose(
    char *to, const char *from, Axis rows, Axis columns, size_t size, bool streams
) {
    _Alignas(LINE) char tile[TILE_ROWS * TILE_BYTES];
    const int64_t most_columns = TILE_BYTES / size;
    for (int64_t y = 0; y < rows.count; y += TILE_ROWS) {
        for (int64_t x = 0; x < columns.count; x += most_columns) {
            const Axis down = {LESSER(TILE_ROWS, rows.count - y), rows.from};
            const Axis across = {LESSER(most_columns, columns.count - x), columns.from};
            fill_tile(tile, from + y * rows.from + x * columns.from, down, across, size);
            copy_rows(
                to + y * rows.to + x * size, tile, &(Axis){down.count, TILE_BYTES, rows.to}, 1,
                across.count * size, streams
            );
        }
    }
}

/* One element over all of `axes`, the last of which is dense in the destination. */
static void fill(char *to, const char *element, Axis *axes, int rank, size_t size, bool streams) {
    _Alignas(LINE) char pattern[STRETCH];
    const int64_t length = axes[rank - 1].count, most = LESSER(length, (int64_t)(STRETCH / size));
    copy_each(pattern, element, (Axis){most, 0, size}, size);
    axes[rank - 1] = (Axis){length / most, 0, most * size};
    copy_rows(to, pattern, axes, rank - (length < 2 * most), most * size, streams);
    if (length % most)
        copy_rows(
            to + (length - length % most) * size, pattern, axes, rank - 1, length % most * size,
            streams
        );
}

/* Exchange the axis before the last with the one along which the source lies. */
static void bring_forward(Axis *axes, int rank) {
    for (int axis = 0; axis < rank - 2; axis++) {
        if (!axes[axis].from) continue;
        if (axes[rank - 2].from && llabs(axes[axis].from) >= llabs(axes[rank - 2].from)) continue;
        const Axis other = axes[rank - 2];
        axes[rank - 2] = axes[axis];
        axes[axis] = other;
    }
}

static void copy_elements(
    char *to, const char *from, Axis *axes, int rank, size_t size, bool streams
) {
    Cursor at;
    if (rank >= 2) bring_forward(axes, rank);
    const Axis last = axes[rank - 1], rows = rank >= 2 ? axes[rank - 2] : (Axis){1};
    const bool turns = last.to == (int64_t)size && last.count * size >= VECTOR && rows.count >= 4 &&
                       llabs(rows.from) < llabs(last.from);
    /* A loop over a few elements, such as the colours of a pixel, is better the outer one. */
    if (!turns && last.count < 8 && rows.count > last.count)
        axes[rank - 1] = rows, axes[rank - 2] = last;
    const int outer = rank - 1 - turns;
    start_walk(&at, outer);
    do {
        if (turns) transpose(to + at.to, from + at.from, rows, last, size, streams);
        else copy_each(to + at.to, from + at.from, axes[rank - 1], size);
    } while (advance(&at, axes, outer));
}

void copy_view(size_t size, const View *from, const View *to, bool streams) {
    if (!size) return;
    Walk walk;
    plan_walk(&walk, from, to, to);
    const Axis last = walk.axes[walk.rank - 1];
    const bool is_dense = last.to == (int64_t)size;
    if (is_dense && size <= STRETCH && is_one_element(&walk)) {
        fill(to->data, from->data, walk.axes, walk.rank, size, streams);
    } else {
        if (is_dense && last.from == last.to) size *= last.count, walk.rank--;
        if (size > VECTOR && !streams && is_far_flung(from))
            gather_rows(to->data, from->data, walk.axes, walk.rank, size);
        else if (size > VECTOR)
            copy_rows(to->data, from->data, walk.axes, walk.rank, size, streams);
        else copy_elements(to->data, from->data, walk.axes, walk.rank, size, streams);
    }
    if (streams) finish_streaming();
}
