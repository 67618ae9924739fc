#include "kernels.h"
#include "python/python.h"

int hold_buffers(PyObject *target, Py_buffer *to, PyObject *source, Py_buffer *from) {
    if (PyObject_GetBuffer(target, to, PyBUF_STRIDED)) return 0;
    if (PyObject_GetBuffer(source, from, PyBUF_STRIDED_RO) == 0) return 1;
    PyBuffer_Release(to);
    return 0;
}

PyObject *release_buffers(Py_buffer *to, Py_buffer *from, const char *problem) {
    PyBuffer_Release(to);
    PyBuffer_Release(from);
    if (problem) return PyErr_Format(PyExc_ValueError, "%s", problem);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"copy_rows", copy_rows, METH_VARARGS, "Copy between arrays of bytes that do not overlap."},
    {"widen_rows", widen_rows, METH_VARARGS, "Copy small integers into float32."},
    {"decode_blosc", decode_blosc, METH_VARARGS, "Decode a box of a frame, or give False."},
    {"read_tls", read_tls, METH_VARARGS, "The bytes read in time, and whether no more can be."},
    {"sum_blocks", sum_blocks, METH_VARARGS, "Sum or average over every second axis."},
    {"decode_labels", decode_labels, METH_VARARGS, "Decode a channel of compressed_segmentation."},
    {0},
};

int add_codecs(PyObject *module) { return PyModule_AddFunctions(module, methods); }
