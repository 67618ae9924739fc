/* Blocks of elements become one each, with the results of `core/views/reducers.py`.
 *
 * The rows of a block are folded into one row of totals, which stays in the L1 cache, and then
 * each run of that row into one value. A sum of floats depends on its order, so there the axes are
 * folded one after another, the first one first, as NumPy does it.
 */
#include "codecs/delivery.h"
#include "codecs/scratch.h"
#include "codecs/vectors.h"

enum { ROW_TOTALS = 2048, MOST_LANES = 16 };

struct Reduction {
    const char *type, *method;
    size_t input_size, total_size, output_size;
    int64_t largest_block;
    bool is_ordered;
    /* Fold `rows` into `totals`; onto what they hold if `adds`. */
    void (*fold)(void *totals, const char *from, Axis rows, Axis along, bool adds);
    void (*merge)(void *totals, const void *others, int64_t count);
    /* Make `count` values of each of `lanes`, from `factor` totals of `rows` elements each. */
    void (*finish)(
        void *to, const void *totals, int64_t count, int64_t factor, int64_t lanes, int64_t rows
    );
};

#define ADD(a, b) (a + b)
/* NaN is skipped, unless a block has nothing else. */
#define LOWER(a, b) (b < a || a != a ? b : a)
#define HIGHER(a, b) (b > a || a != a ? b : a)

#define AS_IS(Total, total, size, shift) total
#define DIVIDED(Total, total, size, shift) total / (Total)size
/* Halves go to the even neighbour. `shift` is the logarithm of `size`, or 0 if it has none. */
#define ROUNDED(Total, total, size, shift)                                             \
    ({                                                                                 \
        const Total by = size;                                                         \
        const Total quotient = shift ? total >> shift : total / by - (total % by < 0); \
        quotient + (2 * (total - quotient * by) + (quotient & 1) > by);                \
    })

#define DEFINE(type, Input, method, name, Total, Output, combine, result, largest, is_ordered)     \
    INLINE Total name##_##type##_at(const char *from) {                                            \
        Input value;                                                                               \
        memcpy(&value, from, sizeof value);                                                        \
        return value;                                                                              \
    }                                                                                              \
    INLINE void name##_##type##_fold_of(                                                           \
        Total *restrict totals, const char *restrict from, int64_t rows, int64_t stride,           \
        int64_t count, int64_t step, bool adds                                                     \
    ) {                                                                                            \
        for (int64_t at = 0; at < count; at++) {                                                   \
            Total total = adds ? totals[at] : name##_##type##_at(from + at * step);                \
            for (int64_t row = !adds; row < rows; row++) {                                         \
                const Total value = name##_##type##_at(from + row * stride + at * step);           \
                total = combine(total, value);                                                     \
            }                                                                                      \
            totals[at] = total;                                                                    \
        }                                                                                          \
    }                                                                                              \
    WIDE_VECTORS                                                                                   \
    static void name##_##type##_fold(                                                              \
        void *totals, const char *from, Axis rows, Axis along, bool adds                           \
    ) {                                                                                            \
        const int64_t count = along.count, step = sizeof(Input);                                   \
        if (along.from != step) {                                                                  \
            name##_##type##_fold_of(totals, from, rows.count, rows.from, count, along.from, adds); \
            return;                                                                                \
        }                                                                                          \
        for (int64_t left = rows.count, taken; left; left -= taken, adds = true) {                 \
            const char *row = from + (rows.count - left) * rows.from;                              \
            taken = left >= 2 ? 2 : 1;                                                             \
            if (taken == 2 && adds)                                                                \
                name##_##type##_fold_of(totals, row, 2, rows.from, count, step, true);             \
            else if (taken == 2)                                                                   \
                name##_##type##_fold_of(totals, row, 2, rows.from, count, step, false);            \
            else if (adds) name##_##type##_fold_of(totals, row, 1, 0, count, step, true);          \
            else name##_##type##_fold_of(totals, row, 1, 0, count, step, false);                   \
        }                                                                                          \
    }                                                                                              \
    static void name##_##type##_merge(void *given, const void *more, int64_t count) {              \
        Total *restrict totals = given;                                                            \
        const Total *restrict others = more;                                                       \
        for (int64_t at = 0; at < count; at++) totals[at] = combine(totals[at], others[at]);       \
    }                                                                                              \
    INLINE void name##_##type##_finish_of(                                                         \
        Output *restrict to, const Total *restrict totals, int64_t count, int64_t factor,          \
        int64_t lanes, int64_t size, int shift                                                     \
    ) {                                                                                            \
        for (int64_t block = 0; block < count; block++) {                                          \
            for (int64_t lane = 0; lane < lanes; lane++) {                                         \
                const Total *run = totals + block * factor * lanes + lane;                         \
                Total total = run[0];                                                              \
                for (int64_t at = 1; at < factor; at++) total = combine(total, run[at * lanes]);   \
                to[block * lanes + lane] = result(Total, total, size, shift);                      \
            }                                                                                      \
        }                                                                                          \
    }                                                                                              \
    WIDE_VECTORS                                                                                   \
    static void name##_##type##_finish(                                                            \
        void *to, const void *totals, int64_t count, int64_t factor, int64_t lanes, int64_t rows   \
    ) {                                                                                            \
        const int64_t size = factor * rows;                                                        \
        const int shift = size & (size - 1) ? 0 : __builtin_ctzll(size);                           \
        const int64_t usual = shift && lanes == 1 ? factor : 0;                                    \
        if (usual == 1) name##_##type##_finish_of(to, totals, count, 1, 1, size, shift);           \
        else if (usual == 2) name##_##type##_finish_of(to, totals, count, 2, 1, size, shift);      \
        else if (usual == 4) name##_##type##_finish_of(to, totals, count, 4, 1, size, shift);      \
        else name##_##type##_finish_of(to, totals, count, factor, lanes, size, shift);             \
    }
#define ENTRY(type, Input, method, name, Total, Output, combine, result, largest, is_ordered) \
    {#type,   #method,    sizeof(Input),        sizeof(Total),         sizeof(Output),        \
     largest, is_ordered, name##_##type##_fold, name##_##type##_merge, name##_##type##_finish},

#define EXTREMES(type, Input, X)                                           \
    X(type, Input, min, min, Input, Input, LOWER, AS_IS, INT64_MAX, false) \
    X(type, Input, max, max, Input, Input, HIGHER, AS_IS, INT64_MAX, false)
/* No block may be so large that its total overflows. */
#define MEAN(X, type, Input, Total, largest) \
    X(type, Input, mean, mean, Total, Input, ADD, ROUNDED, largest, false)
#define SMALL(X, type, Input, largest)     \
    MEAN(X, type, Input, int32_t, largest) \
    X(type, Input, sum, sum, int32_t, int32_t, ADD, AS_IS, largest, false)
/* Of two that fit, the first is chosen. */
/* clang-format off */
#define ALL_REDUCTIONS(X)                                                                        \
    INTEGERS(EXTREMES, X)                                                                        \
    FLOATS(EXTREMES, X)                                                                          \
    SMALL(X, u1, uint8_t, 1 << 23)                                                               \
    SMALL(X, i1, int8_t, 1 << 23)                                                                \
    SMALL(X, u2, uint16_t, 1 << 15)                                                              \
    SMALL(X, i2, int16_t, 1 << 15)                                                               \
    X(u2, uint16_t, mean, wide_mean, int64_t, uint16_t, ADD, ROUNDED, INT32_MAX, false)          \
    X(i2, int16_t, mean, wide_mean, int64_t, int16_t, ADD, ROUNDED, INT32_MAX, false)            \
    MEAN(X, u4, uint32_t, int64_t, INT32_MAX)                                                    \
    MEAN(X, i4, int32_t, int64_t, INT32_MAX)                                                     \
    MEAN(X, u8, uint64_t, __int128, INT32_MAX)                                                   \
    MEAN(X, i8, int64_t, __int128, INT32_MAX)                                                    \
    X(f4, float, mean, mean, float, float, ADD, DIVIDED, 512, true)                              \
    X(f4, float, mean, wide_mean, double, float, ADD, DIVIDED, INT32_MAX, true)                  \
    X(f8, double, mean, mean, double, double, ADD, DIVIDED, INT32_MAX, true)
/* clang-format on */

ALL_REDUCTIONS(DEFINE)

bool choose_reduction(Delivery *delivery, const char *type, const char *method) {
    enum {
        MOST_ORDERED = 16, /* Along a longer axis NumPy adds floats in another order. */
        MOST_FACTOR = 1 << 16 /* A row of totals holds at least one whole run. */
    };
    static const Reduction known[] = {ALL_REDUCTIONS(ENTRY)};
    int64_t block = 1, longest = 1;
    for (int axis = 0; axis < delivery->rank; axis++) {
        if (__builtin_mul_overflow(block, delivery->factors[axis], &block)) return false;
        longest = GREATER(longest, delivery->factors[axis]);
    }
    if (longest > MOST_FACTOR) return false;
    for (const Reduction *each = known; each < known + sizeof known / sizeof *known; each++) {
        if (strcmp(each->type, type) || strcmp(each->method, method)) continue;
        if (block > each->largest_block || (each->is_ordered && longest > MOST_ORDERED)) continue;
        delivery->reduction = each;
        delivery->input_size = each->input_size;
        delivery->output_size = each->output_size;
        return true;
    }
    return false;
}

/* An axis of the source, and how many of its elements become one. */
typedef struct {
    int64_t count, stride, factor;
} Reduced;

/* One row of blocks. */
typedef struct {
    const Reduction *reduction;
    Axis within[MOST_RANK], along; /* The axes of a block but the last, and the row itself. */
    size_t row_bytes; /* Of the totals. Each axis of `within` has room for a row. */
} Blocks;

/* Fold the first `rank` axes of `within`. */
static void fold(const Blocks *blocks, int rank, const char *from, char *totals, bool adds) {
    const Reduction *reduction = blocks->reduction;
    const Axis axis = rank ? blocks->within[rank - 1] : (Axis){1};
    if (rank <= 1) {
        reduction->fold(totals, from, axis, blocks->along, adds);
        return;
    }
    for (int64_t at = 0; at < axis.count; at++, from += axis.from) {
        if (at && reduction->is_ordered) {
            fold(blocks, rank - 1, from, totals + blocks->row_bytes, false);
            reduction->merge(totals, totals + blocks->row_bytes, blocks->along.count);
        } else {
            fold(blocks, rank - 1, from, totals, adds || at);
        }
    }
}

/* The axes in `order`, as few as will do but at least one. */
static int merge_axes(const Delivery *delivery, const View *from, const int *order, Reduced *axes) {
    int rank = 0;
    for (int at = 0; at < from->rank; at++) {
        const int64_t count = from->shape[order[at]];
        Reduced next = {count, from->strides[order[at]], delivery_factor(delivery, order[at])};
        if (count == 1) continue;
        next.factor = LESSER(next.factor, count);
        if (rank && axes[rank - 1].factor == 1 && count % next.factor == 0 &&
            axes[rank - 1].stride == count * next.stride)
            next.count *= axes[--rank].count;
        axes[rank++] = next;
    }
    if (!rank) axes[rank++] = (Reduced){1, 0, 1};
    return rank;
}

/* Into results that lie side by side. Each element of the last axis is `lanes` values. */
static bool reduce_axes(
    const Reduction *reduction, const char *from, const Reduced *axes, int rank, int64_t lanes,
    char *to, Fault *fault
) {
    const Reduced last = axes[--rank];
    const int64_t most_blocks = GREATER(1, ROW_TOTALS / lanes / last.factor);
    const int64_t most = LESSER(last.count, most_blocks * last.factor);
    Blocks blocks = {reduction, .row_bytes = most * lanes * reduction->total_size};
    Blob *totals = scratch_new(blocks.row_bytes * (reduction->is_ordered ? rank + 1 : 1), fault);
    if (!totals) return false;
    Axis outer[MOST_RANK];
    for (int axis = 0; axis < rank; axis++) {
        const Reduced each = axes[axis];
        outer[axis] = (Axis){(each.count - 1) / each.factor + 1, each.stride * each.factor};
    }
    Cursor row;
    start_walk(&row, rank);
    do {
        int folded = 0;
        int64_t rows = 1;
        for (int axis = 0; axis < rank; axis++) {
            const Reduced each = axes[axis];
            const int64_t count = LESSER(each.factor, each.count - row.index[axis] * each.factor);
            if (count > 1) blocks.within[folded++] = (Axis){count, each.stride};
            rows *= count;
        }
        for (int64_t at = 0, count; at < last.count; at += count) {
            const int64_t factor = LESSER(last.factor, last.count - at);
            const int64_t results = LESSER(most, last.count - at) / factor;
            count = results * factor;
            blocks.along = (Axis){count * lanes, last.stride / lanes};
            fold(&blocks, folded, from + row.from + at * last.stride, totals->data, false);
            reduction->finish(to, totals->data, results, factor, lanes, rows);
            to += results * lanes * reduction->output_size;
        }
    } while (advance(&row, outer, rank));
    scratch_release(totals);
    return true;
}

bool reduce_view(
    const Delivery *delivery, const View *from, const View *to, bool streams, Fault *fault
) {
    int order[MOST_RANK];
    if (!delivery->reduction->is_ordered) sort_axes(from, order);
    else
        for (int axis = 0; axis < from->rank; axis++) order[axis] = axis;
    Reduced axes[MOST_RANK];
    int rank = merge_axes(delivery, from, order, axes);
    /* A few channels that are not reduced would make very short rows. */
    const Reduced last = axes[rank - 1];
    const bool has_lanes = rank > 1 && last.factor == 1 && last.count <= MOST_LANES &&
                           axes[rank - 2].stride == last.count * last.stride;
    View made = *to;
    Blob *results = scratch_new(make_dense(&made, order, delivery->output_size), fault);
    const bool ok = results && reduce_axes(
                                   delivery->reduction, from->data, axes, rank - has_lanes,
                                   has_lanes ? last.count : 1, made.data = results->data, fault
                               );
    if (ok) copy_view(delivery->output_size, &made, to, streams);
    scratch_release(results);
    return ok;
}
