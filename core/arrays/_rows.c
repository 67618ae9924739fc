/* Copying a chunk into a slab: many short rows, each to memory that is in no cache.
 *
 * NumPy waits for each row's cache lines in turn. Asking for them some rows ahead halves the time.
 */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <string.h>

enum { AHEAD = 16, LINE = 64, MOST_AXES = 64 };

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
        for (Py_ssize_t at = 0; at < width; at += LINE) __builtin_prefetch(target + at, 1);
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

static PyObject *copy_rows(PyObject *module, PyObject *arguments) {
    PyObject *target, *source;
    Py_buffer to, from;
    if (!PyArg_ParseTuple(arguments, "OO", &target, &source)) return NULL;
    if (PyObject_GetBuffer(target, &to, PyBUF_STRIDED)) return NULL;
    if (PyObject_GetBuffer(source, &from, PyBUF_STRIDED_RO)) {
        PyBuffer_Release(&to);
        return NULL;
    }
    const int alike = are_alike(&to, &from);
    if (alike) {
        Py_BEGIN_ALLOW_THREADS
        copy_all(&to, &from);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&to);
    PyBuffer_Release(&from);
    if (!alike) return PyErr_Format(PyExc_ValueError, "needs rows of bytes, of one shape");
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"copy_rows", copy_rows, METH_VARARGS, "Copy between arrays of bytes that do not overlap."},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_rows", NULL, 0, methods};

PyMODINIT_FUNC PyInit__rows(void) { return PyModule_Create(&definition); }
