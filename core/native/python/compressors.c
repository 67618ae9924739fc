/* The functions of `codecs/compressors.h`. All release the interpreter's lock. */
#include "python/arguments.h"

#include "codecs/compressors.h"
#include "codecs/frame_writer.h"

static PyObject *with_blosc(PyObject *module, PyObject *arguments) {
    Py_buffer plain;
    BloscSettings settings;
    Py_ssize_t block_size, width;
    PyObject *result = NULL;
    if (!PyArg_ParseTuple(
            arguments, "y*siinn", &plain, &settings.codec, &settings.level, &settings.shuffle,
            &block_size, &width
        ))
        return NULL;
    settings.block_size = block_size, settings.width = width;
    if (require(blosc_accepts(&settings, plain.len), "blosc refuses the settings or the size")) {
        Slice stored;
        Fault fault;
        Blob *blob;
        Py_BEGIN_ALLOW_THREADS
        blob = compress_blosc(&settings, (Slice){plain.buf, plain.len}, &stored, &fault);
        Py_END_ALLOW_THREADS
        result = blob ? view_of_blob(blob, stored) : raise_fault(&fault);
    }
    PyBuffer_Release(&plain);
    return result;
}

static PyObject *from_rows(PyObject *module, PyObject *arguments) {
    PyObject *array, *result;
    int level;
    Py_buffer buffer;
    View values;
    if (!PyArg_ParseTuple(arguments, "Oi", &array, &level) ||
        !require(level >= 1 && level <= 9, "no such level") ||
        !hold_view(array, false, &buffer, &values))
        return NULL;
    if (frame_suits(&values, buffer.itemsize)) {
        Slice stored;
        Fault fault;
        Blob *blob;
        Py_BEGIN_ALLOW_THREADS
        blob = compress_rows(&values, buffer.itemsize, level, &stored, &fault);
        Py_END_ALLOW_THREADS
        result = blob ? view_of_blob(blob, stored) : raise_fault(&fault);
    } else {
        result = Py_NewRef(Py_None);
    }
    PyBuffer_Release(&buffer);
    return result;
}

static PyObject *with_zstd(PyObject *module, PyObject *arguments) {
    Py_buffer plain;
    int level, has_checksum;
    Slice stored;
    Fault fault;
    Blob *blob;
    if (!PyArg_ParseTuple(arguments, "y*ip", &plain, &level, &has_checksum)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    blob = compress_zstd(level, has_checksum, (Slice){plain.buf, plain.len}, &stored, &fault);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&plain);
    return blob ? view_of_blob(blob, stored) : raise_fault(&fault);
}

int add_compressors(PyObject *module) {
    static PyMethodDef functions[] = {
        {"compress_blosc", with_blosc, METH_VARARGS, NULL},
        {"compress_rows", from_rows, METH_VARARGS, NULL},
        {"compress_zstd", with_zstd, METH_VARARGS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
