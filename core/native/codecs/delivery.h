/* Making a `Delivery`, and its three kinds. Any thread may call these; the views never overlap. */
#pragma once

#include "codecs/views.h"

/* Each number's name in NumPy, and its type. */
#define INTEGERS(X, ...)                                                                  \
    X(u1, uint8_t, __VA_ARGS__)                                                           \
    X(i1, int8_t, __VA_ARGS__)                                                            \
    X(u2, uint16_t, __VA_ARGS__) X(i2, int16_t, __VA_ARGS__) X(u4, uint32_t, __VA_ARGS__) \
        X(i4, int32_t, __VA_ARGS__) X(u8, uint64_t, __VA_ARGS__) X(i8, int64_t, __VA_ARGS__)
#define FLOATS(X, ...) X(f4, float, __VA_ARGS__) X(f8, double, __VA_ARGS__)

/* Converts `count` elements that lie side by side. */
typedef void Cast(char *to, const char *from, size_t count);
typedef struct Reduction Reduction;

/* Plain data, which needs no freeing. With neither `cast` nor `reduction` it is a copy. */
struct Delivery {
    size_t input_size, output_size;
    Cast *cast;
    const Reduction *reduction;
    int rank; /* Of `factors`. */
    int64_t factors[MOST_RANK];
};

/* Types have their names in NumPy, such as "u2". Each gives false if it has no such loop. */
bool choose_cast(Delivery *delivery, const char *source, const char *target);
/* For a delivery that has its factors. */
bool choose_reduction(Delivery *delivery, const char *type, const char *method);

static inline bool is_copy(const Delivery *delivery) {
    return !delivery->cast && !delivery->reduction;
}

/* As `deliver`, for a part of a destination. `streams` is whether the whole is far flung. */
bool deliver_part(
    const Delivery *delivery, const View *from, const View *to, bool streams, Fault *fault
);

/* The kinds of `deliver_part`, for views that are not empty. */
void copy_view(size_t itemsize, const View *from, const View *to, bool streams);
bool cast_view(
    const Delivery *delivery, const View *from, const View *to, bool streams, Fault *fault
);
bool reduce_view(
    const Delivery *delivery, const View *from, const View *to, bool streams, Fault *fault
);
