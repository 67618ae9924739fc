/* Casts between numbers. Floats saturate into integers, and NaN becomes 0; all else is as in C. */
#include "codecs/delivery.h"
#include "codecs/scratch.h"
#include "codecs/vectors.h"

enum { SHORTEST_ROW = 16, PART_BYTES = 128 * KiB };

#define IS_SIGNED(type) ((type) - 1 < (type)1)
#define MOST(type) ((type)(UINT64_MAX >> (64 - 8 * sizeof(type) + IS_SIGNED(type))))
#define LEAST(type) ((type)(IS_SIGNED(type) ? -MOST(type) - 1 : 0))

#define PLAINLY(value, Source, Target) (Target) value
/* The largest integer may be no float, but the power of two after it is. */
#define SATURATING(value, Source, Target)                       \
    value >= (Source)(MOST(Target) / 2 + 1) * 2 ? MOST(Target)  \
    : value > (Source)LEAST(Target)             ? (Target)value \
    : value == value                            ? LEAST(Target) \
                                                : 0

#define DEFINE(target, Target, source, Source, convert)                                            \
    WIDE_VECTORS                                                                                   \
    static void source##_to_##target(char *restrict to, const char *restrict from, size_t count) { \
        for (size_t at = 0; at < count; at++) {                                                    \
            Source value;                                                                          \
            memcpy(&value, from + at * sizeof value, sizeof value);                                \
            const Target result = convert(value, Source, Target);                                  \
            memcpy(to + at * sizeof result, &result, sizeof result);                               \
        }                                                                                          \
    }
#define ENTRY(target, Target, source, Source, convert) \
    {#source, #target, sizeof(Source), sizeof(Target), source##_to_##target},

#define FROM(X, source, Source, to_integer) \
    INTEGERS(X, source, Source, to_integer) FLOATS(X, source, Source, PLAINLY)
#define ALL_CASTS(X)                                                                               \
    FROM(X, u1, uint8_t, PLAINLY)                                                                  \
    FROM(X, i1, int8_t, PLAINLY)                                                                   \
    FROM(X, u2, uint16_t, PLAINLY) FROM(X, i2, int16_t, PLAINLY) FROM(X, u4, uint32_t, PLAINLY)    \
        FROM(X, i4, int32_t, PLAINLY) FROM(X, u8, uint64_t, PLAINLY) FROM(X, i8, int64_t, PLAINLY) \
            FROM(X, f4, float, SATURATING) FROM(X, f8, double, SATURATING)

ALL_CASTS(DEFINE)

bool choose_cast(Delivery *delivery, const char *source, const char *target) {
    static const struct {
        char source[3], target[3];
        uint8_t input_size, output_size;
        Cast *cast;
    } casts[] = {ALL_CASTS(ENTRY)};
    for (size_t at = 0; at < sizeof casts / sizeof *casts; at++) {
        if (strcmp(casts[at].source, source) || strcmp(casts[at].target, target)) continue;
        *delivery = (Delivery){casts[at].input_size, casts[at].output_size, casts[at].cast};
        return true;
    }
    return false;
}

WIDE_VECTORS
static void cast_rows(
    const Delivery *delivery, char *to, const char *from, const Walk *walk, bool streams
) {
    const size_t input = delivery->input_size, output = delivery->output_size;
    const size_t length = walk->axes[walk->rank - 1].count;
    streams = streams && is_worth_streaming(to, walk->axes[walk->rank - 2].to, length * output);
    const size_t most = streams ? STRETCH / output : length;
    _Alignas(LINE) char made[STRETCH];
    Cursor row;
    start_walk(&row, walk->rank - 1);
    do {
        for (size_t at = 0; at < length; at += most) {
            const size_t count = LESSER(most, length - at);
            char *target = to + row.to + at * output;
            delivery->cast(streams ? made : target, from + row.from + at * input, count);
            if (streams) stream_bytes(target, made, count * output);
        }
    } while (advance(&row, walk->axes, walk->rank - 1));
    if (streams) finish_streaming();
}

/* For any other layout: gather the values, cast them in one run, and copy them to their place. */
static bool cast_in_parts(
    const Delivery *delivery, const View *from, const View *to, bool streams, Fault *fault
) {
    const size_t count = count_elements(from);
    if (count * GREATER(delivery->input_size, delivery->output_size) > PART_BYTES) {
        /* Halve the axis that is the slowest in both views, so that both keep their runs. */
        int axis = 0;
        int64_t longest = -1;
        for (int at = 0; at < from->rank; at++) {
            const int64_t stride = LESSER(llabs(from->strides[at]), llabs(to->strides[at]));
            if (from->shape[at] > 1 && stride * from->shape[at] > longest)
                axis = at, longest = stride * from->shape[at];
        }
        View source = *from, target = *to;
        const int64_t half = source.shape[axis] = target.shape[axis] = from->shape[axis] / 2;
        if (!cast_in_parts(delivery, &source, &target, streams, fault)) return false;
        source.data += half * source.strides[axis];
        target.data += half * target.strides[axis];
        source.shape[axis] = target.shape[axis] = from->shape[axis] - half;
        return cast_in_parts(delivery, &source, &target, streams, fault);
    }
    int order[MOST_RANK];
    sort_axes(to, order);
    View gathered = *to, made = *to;
    const size_t input = make_dense(&gathered, order, delivery->input_size);
    Blob *scratch = scratch_new(input + make_dense(&made, order, delivery->output_size), fault);
    if (!scratch) return false;
    gathered.data = scratch->data;
    made.data = scratch->data + input;
    copy_view(delivery->input_size, from, &gathered, false);
    delivery->cast(made.data, gathered.data, count);
    copy_view(delivery->output_size, &made, to, streams);
    scratch_release(scratch);
    return true;
}

bool cast_view(
    const Delivery *delivery, const View *from, const View *to, bool streams, Fault *fault
) {
    Walk walk;
    plan_walk(&walk, from, to, to);
    const Axis last = walk.axes[walk.rank - 1];
    if (is_one_element(&walk)) {
        char element[sizeof(double)];
        View made = *from;
        delivery->cast(made.data = element, from->data, 1);
        copy_view(delivery->output_size, &made, to, streams);
    } else if (
        last.from == (int64_t)delivery->input_size && last.to == (int64_t)delivery->output_size &&
        last.count >= SHORTEST_ROW
    ) {
        cast_rows(delivery, to->data, from->data, &walk, streams);
    } else {
        return cast_in_parts(delivery, from, to, streams, fault);
    }
    return true;
}
