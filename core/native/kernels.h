#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <stdint.h>
#include <string.h>

enum { LINE = 64, MOST_AXES = 64 };

/* Get a buffer to write and one to read, or neither and an exception. */
int hold_buffers(PyObject *target, Py_buffer *to, PyObject *source, Py_buffer *from);

/* Let go of both. Gives None, or raises ValueError if there is a `problem`. */
PyObject *release_buffers(Py_buffer *to, Py_buffer *from, const char *problem);

PyObject *copy_rows(PyObject *module, PyObject *arguments);
PyObject *sum_blocks(PyObject *module, PyObject *arguments);
PyObject *decode_labels(PyObject *module, PyObject *arguments);
