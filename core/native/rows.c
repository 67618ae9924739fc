/* Copying a chunk into a slab: many short rows, each to memory that is in no cache.
 *
 * NumPy waits for each row's cache lines in turn. Asking for them some rows ahead halves the time.
 */
#include "kernels.h"

enum { AHEAD = 16 };

static void copy_all(const Py_buffer *to, const Py_buffer *from) {
    const int outer = to->ndim - 1;
    const Py_ssize_t width = to->shape[outer], rows = to->len / width;
    Py_ssize_t index[MOST_AXES] = {0};
    char *target = to->buf, *targets[AHEAD];
    const char *source = from->buf, *sources[AHEAD];

    for (Py_ssize_t row = 0; row < rows + AHEAD; row++) {
        const int slot = row % AHEAD;
        if (row >= AHEAD) memcpy(targets[slot], sources[slot], width);
        if (row >= rows) continue;
        targets[slot] = target;
        sources[slot] = source;
        for (Py_ssize_t at = 0; at < width; at += LINE) {
            __builtin_prefetch(target + at, 1);
            __builtin_prefetch(source + at);
        }
        for (int axis = outer - 1; axis >= 0; axis--) {
            const int wraps = ++index[axis] == to->shape[axis];
            const Py_ssize_t steps = wraps ? 1 - to->shape[axis] : 1;
            target += steps * to->strides[axis];
            source += steps * from->strides[axis];
            if (!wraps) break;
            index[axis] = 0;
        }
    }
}

static int are_alike(const Py_buffer *to, const Py_buffer *from) {
    const int last = to->ndim - 1;
    return last >= 0 && last < MOST_AXES && to->ndim == from->ndim && to->len > 0 &&
           to->itemsize == 1 && from->itemsize == 1 &&
           to->strides[last] == 1 && from->strides[last] == 1 &&
           memcmp(to->shape, from->shape, to->ndim * sizeof *to->shape) == 0;
}

PyObject *copy_rows(PyObject *module, PyObject *arguments) {
    PyObject *target, *source;
    Py_buffer to, from;
    if (!PyArg_ParseTuple(arguments, "OO", &target, &source)) return NULL;
    if (!hold_buffers(target, &to, source, &from)) return NULL;
    if (!are_alike(&to, &from)) return release_buffers(&to, &from, "needs rows of bytes");
    Py_BEGIN_ALLOW_THREADS
    copy_all(&to, &from);
    Py_END_ALLOW_THREADS
    return release_buffers(&to, &from, NULL);
}
