/* Native buffers as Python objects, and Python's as native views. */
#include "python/python.h"

typedef struct {
    PyObject_HEAD
    Blob *blob;
    Slice bytes;
} Buffer;

static PyTypeObject *buffer_type;

static void buffer_free(PyObject *self) {
    blob_release(((Buffer *)self)->blob);
    free_object(self);
}

static int buffer_export(PyObject *self, Py_buffer *view, int flags) {
    const Slice bytes = ((Buffer *)self)->bytes;
    return PyBuffer_FillInfo(view, self, (void *)bytes.data, bytes.size, false, flags);
}

PyObject *view_of_blob(Blob *blob, Slice bytes) {
    Buffer *buffer = PyObject_New(Buffer, buffer_type);
    if (!buffer) {
        blob_release(blob);
        return NULL;
    }
    buffer->blob = blob;
    buffer->bytes = bytes;
    PyObject *view = PyMemoryView_FromObject((PyObject *)buffer);
    Py_DECREF(buffer);
    return view;
}

bool hold_view(PyObject *array, bool is_written, Py_buffer *buffer, View *view) {
    if (PyObject_GetBuffer(array, buffer, is_written ? PyBUF_STRIDED : PyBUF_STRIDED_RO))
        return false;
    if (buffer->ndim > MOST_RANK) {
        PyBuffer_Release(buffer);
        PyErr_SetString(PyExc_ValueError, "too many axes");
        return false;
    }
    view->data = buffer->buf;
    view->rank = buffer->ndim;
    for (int axis = 0; axis < view->rank; axis++) {
        view->shape[axis] = buffer->shape[axis];
        view->strides[axis] = buffer->strides[axis];
    }
    return true;
}

static PyObject *allocate(PyObject *module, PyObject *given) {
    const size_t size = PyLong_AsSize_t(given);
    if (PyErr_Occurred()) return NULL;
    Blob *blob = blob_new(size);
    return blob ? view_of_blob(blob, (Slice){blob->data, size}) : PyErr_NoMemory();
}

static PyObject *usage(PyObject *module, PyObject *nothing) {
    size_t taken, gaps;
    pool_usage(&taken, &gaps);
    return Py_BuildValue("nn", (Py_ssize_t)taken, (Py_ssize_t)gaps);
}

static PyObject *shrink(PyObject *module, PyObject *given) {
    const size_t keep = PyLong_AsSize_t(given);
    if (PyErr_Occurred()) return NULL;
    pool_shrink(keep);
    Py_RETURN_NONE;
}

int add_buffers(PyObject *module) {
    static PyType_Slot slots[] = {
        {Py_tp_dealloc, buffer_free}, {Py_bf_getbuffer, buffer_export}, {0}
    };
    static PyType_Spec spec = {
        "arrayfs.core.native.Buffer", sizeof(Buffer), 0, Py_TPFLAGS_DISALLOW_INSTANTIATION, slots
    };
    static PyMethodDef functions[] = {
        {"pool_allocate", allocate, METH_O, NULL},
        {"pool_usage", usage, METH_NOARGS, NULL},
        {"pool_shrink", shrink, METH_O, NULL},
        {0},
    };
    if (!(buffer_type = add_type(module, &spec))) return -1;
    if (PyModule_AddIntMacro(module, LEAST_POOLED)) return -1;
    return PyModule_AddFunctions(module, functions);
}
