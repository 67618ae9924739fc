/* The type `Decoder`, and single steps for the pipelines that Python runs. */
#include "codecs/decoder.h"
#include "python/arguments.h"

typedef struct {
    PyObject_HEAD
    Decoder decoder;
} DecoderObject;

static PyTypeObject *decoder_type;

const Decoder *decoder_of(PyObject *object) {
    if (Py_IS_TYPE(object, decoder_type)) return &((DecoderObject *)object)->decoder;
    PyErr_SetString(PyExc_TypeError, "a Decoder is needed");
    return NULL;
}

static Slice slice_of(const Py_buffer *buffer) { return (Slice){buffer->buf, buffer->len}; }

static bool read_step(PyObject *given, Step *step) {
    const char *name;
    long long option;
    PyObject *number;
    if (!PyArg_Parse(given, "(sLO!)", &name, &option, &PyLong_Type, &number)) return false;
    int overflow;
    const long long limit = PyLong_AsLongLongAndOverflow(number, &overflow);
    *step = (Step){undo_named(name), overflow > 0 ? INT64_MAX : limit, false, option};
    return require(step->undo && (overflow > 0 || limit >= 0), "no such step");
}

static bool read_steps(PyObject *steps, Decoder *decoder) {
    if (!require(PyTuple_Size(steps) <= MOST_STEPS, "too many steps")) return false;
    decoder->step_count = PyTuple_Size(steps);
    for (int at = 0; at < decoder->step_count; at++)
        if (!read_step(PyTuple_GetItem(steps, at), &decoder->steps[at])) return false;
    return true;
}

static bool read_swaps(PyObject *swaps, Decoder *decoder) {
    decoder->swap_count = PyTuple_Size(swaps);
    decoder->swaps = allocate_small(decoder->swap_count * sizeof(Swap));
    for (size_t at = 0; at < decoder->swap_count; at++) {
        int offset, width, count;
        if (!PyArg_Parse(PyTuple_GetItem(swaps, at), "(iii)", &offset, &width, &count))
            return false;
        const Swap swap = decoder->swaps[at] = (Swap){offset, width, count};
        const bool fits = offset >= 0 && width > 0 && count > 0 &&
                          swap.offset + swap.width * swap.count <= decoder->itemsize;
        if (!require(fits, "a swap lies outside the element")) return false;
    }
    return true;
}

/* No product of a chunk's sizes and strides may overflow later. */
static bool is_addressable(const Decoder *decoder) {
    const View *chunk = &decoder->chunk;
    double size = GREATER(decoder->itemsize, 1), span = 0;
    for (int axis = 0; axis < chunk->rank; axis++) {
        size *= GREATER(chunk->shape[axis], 1);
        span += (double)GREATER(chunk->shape[axis] - 1, 0) * chunk->strides[axis];
    }
    return size < 0x1p63 && span + decoder->itemsize < 0x1p63;
}

/* `details` are the strides of a dense chunk, or the shape of a block of labels. */
static bool read_layout(const char *name, PyObject *shape, PyObject *details, Decoder *decoder) {
    static const char *const names[] = {
        [DENSE] = "dense", [HEADED] = "headed", [CLIPPED] = "clipped", [LABELS] = "labels"
    };
    while (strcmp(names[decoder->arrangement], name))
        if (!require(decoder->arrangement++ < LABELS, "no such arrangement")) return false;
    View *chunk = &decoder->chunk;
    int64_t numbers[MOST_RANK];
    int count;
    if (!read_numbers(shape, 0, chunk->shape, &chunk->rank)) return false;
    if (!read_numbers(details, decoder->arrangement == LABELS, numbers, &count)) return false;
    if (decoder->arrangement == DENSE) {
        if (!require(count == chunk->rank, "each axis needs a stride")) return false;
        memcpy(chunk->strides, numbers, count * sizeof *numbers);
    } else if (decoder->arrangement == LABELS) {
        const bool fits = count == 3 && chunk->rank == 4 &&
                          (decoder->itemsize == 4 || decoder->itemsize == 8) &&
                          (double)numbers[0] * numbers[1] * numbers[2] <= UINT32_MAX;
        if (!require(fits, "these are no blocks of labels")) return false;
        memcpy(decoder->block, numbers, sizeof decoder->block);
    }
    if (is_addressable(decoder)) return true;
    raise_fault(&(Fault){TOO_LARGE, "a chunk is over the limit of 8 EiB"});
    return false;
}

static PyObject *decoder_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    const char *arrangement;
    int itemsize;
    PyObject *shape, *details, *swaps, *steps;
    if (!PyArg_ParseTuple(
            arguments, "siOOO!O!", &arrangement, &itemsize, &shape, &details, &PyTuple_Type, &swaps,
            &PyTuple_Type, &steps
        ))
        return NULL;
    DecoderObject *self = PyObject_New(DecoderObject, type);
    if (!self) return NULL;
    Decoder *decoder = &self->decoder;
    *decoder = (Decoder){.itemsize = itemsize};
    if (!require(itemsize >= 0, "a negative size") ||
        !read_layout(arrangement, shape, details, decoder) || !read_swaps(swaps, decoder) ||
        !read_steps(steps, decoder))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void decoder_free(PyObject *self) {
    free(((DecoderObject *)self)->decoder.swaps);
    free_object(self);
}

static bool read_extent(const Decoder *decoder, PyObject *given, int64_t *extent) {
    int rank;
    if (!read_numbers(given, decoder->arrangement == LABELS, extent, &rank)) return false;
    bool fits = rank == decoder->chunk.rank;
    for (int axis = 0; fits && axis < rank; axis++)
        fits = extent[axis] <= decoder->chunk.shape[axis];
    return require(fits, "the extent does not fit the chunk");
}

static bool read_selection(PyObject *given, const int64_t *extent, int rank, Selection *wanted) {
    bool fits = PyTuple_Size(given) == rank;
    for (int axis = 0; fits && axis < rank; axis++) {
        long long start, count, step;
        if (!PyArg_Parse(PyTuple_GetItem(given, axis), "(LLL)", &start, &count, &step))
            return false;
        fits = 0 <= start && start < extent[axis] && count > 0 && step > 0 &&
               count - 1 <= (extent[axis] - 1 - start) / step;
        wanted->start[axis] = start, wanted->count[axis] = count, wanted->step[axis] = step;
    }
    return require(fits, "the selection does not fit the chunk");
}

static PyObject *tuple_of(const int64_t *numbers, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int at = 0; tuple && at < count; at++) {
        PyObject *number = PyLong_FromLongLong(numbers[at]);
        if (!number || PyTuple_SetItem(tuple, at, number)) Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *decode(PyObject *self, PyObject *arguments) {
    const Decoder *decoder = decoder_of(self);
    Py_buffer stored;
    PyObject *given, *result = NULL;
    int64_t extent[MOST_RANK];
    if (!PyArg_ParseTuple(arguments, "y*O", &stored, &given)) return NULL;
    if (read_extent(decoder, given, extent)) {
        View values;
        Fault fault;
        Blob *blob;
        Py_BEGIN_ALLOW_THREADS
        blob = decode_whole(decoder, slice_of(&stored), extent, &values, &fault);
        Py_END_ALLOW_THREADS
        result =
            !blob ? raise_fault(&fault)
                  : Py_BuildValue(
                        "NNN", view_of_blob(blob, (Slice){blob->data, blob->size}),
                        tuple_of(values.shape, values.rank), tuple_of(values.strides, values.rank)
                    );
    }
    PyBuffer_Release(&stored);
    return result;
}

static PyObject *decode_selection(PyObject *self, PyObject *arguments) {
    const Decoder *decoder = decoder_of(self);
    const int rank = decoder->chunk.rank;
    Py_buffer stored, target;
    PyObject *given, *selection, *delivering, *out;
    long long offset = -1;
    if (!PyArg_ParseTuple(
            arguments, "y*OO!OO|L", &stored, &given, &PyTuple_Type, &selection, &delivering, &out,
            &offset
        ))
        return NULL;
    const Delivery *delivery = delivery_of(delivering);
    int64_t extent[MOST_RANK];
    Selection wanted;
    View to;
    Fault fault;
    bool ok = delivery && read_extent(decoder, given, extent) &&
              read_selection(selection, extent, rank, &wanted) &&
              require(delivery_input_size(delivery) == decoder->itemsize, "the wrong type") &&
              require(offset < 0 || plain_size(decoder), "it cannot be read by range") &&
              hold_destination(out, delivery, wanted.count, rank, &target, &to);
    if (ok) {
        const Slice bytes = slice_of(&stored);
        Py_BEGIN_ALLOW_THREADS
        ok = offset < 0 ? decode_into(decoder, bytes, extent, &wanted, delivery, &to, &fault)
                        : deliver_plain(decoder, bytes, offset, &wanted, delivery, &to, &fault);
        Py_END_ALLOW_THREADS
        PyBuffer_Release(&target);
        if (!ok) raise_fault(&fault);
    }
    PyBuffer_Release(&stored);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *undo_step(PyObject *module, PyObject *arguments) {
    PyObject *given, *data;
    Py_buffer stored;
    Step step;
    Fault fault;
    if (!PyArg_ParseTuple(arguments, "OO", &given, &data) || !read_step(given, &step)) return NULL;
    if (PyObject_GetBuffer(data, &stored, PyBUF_SIMPLE)) return NULL;
    Held held = {slice_of(&stored)};
    bool ok;
    Py_BEGIN_ALLOW_THREADS
    ok = run_step(&step, lasting_new, &held, &fault) && make_lasting(&held, &fault);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&stored);
    if (ok) return view_of_blob(held.blob, held.bytes);
    blob_release(held.blob);
    return raise_fault(&fault);
}

static PyObject *crc32c(PyObject *module, PyObject *arguments) {
    Py_buffer data;
    unsigned int crc = 0;
    if (!PyArg_ParseTuple(arguments, "y*|I", &data, &crc)) return NULL;
    /* Getting the GIL back can take far longer than a short checksum. */
    PyThreadState *state = data.len >= 256 * KiB ? PyEval_SaveThread() : NULL;
    crc = extend_crc32c(crc, slice_of(&data));
    if (state) PyEval_RestoreThread(state);
    PyBuffer_Release(&data);
    return PyLong_FromUnsignedLong(crc);
}

static PyObject *block_header(PyObject *module, PyObject *arguments) {
    Py_buffer stored;
    PyObject *given, *result = NULL;
    View full;
    if (!PyArg_ParseTuple(arguments, "y*O", &stored, &given)) return NULL;
    if (read_numbers(given, 0, full.shape, &full.rank)) {
        int64_t shape[MOST_RANK];
        Slice body;
        Fault fault;
        result = read_block_header(&full, slice_of(&stored), shape, &body, &fault)
                     ? Py_BuildValue(
                           "Nn", tuple_of(shape, full.rank), stored.len - (Py_ssize_t)body.size
                       )
                     : raise_fault(&fault);
    }
    PyBuffer_Release(&stored);
    return result;
}

int add_codecs(PyObject *module) {
    static PyMethodDef methods[] = {
        {"decode", decode, METH_VARARGS, NULL},
        {"decode_into", decode_selection, METH_VARARGS, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, decoder_new}, {Py_tp_dealloc, decoder_free}, {Py_tp_methods, methods}, {0}
    };
    static PyType_Spec spec = {"arrayfs.core.native.Decoder", sizeof(DecoderObject), 0, 0, slots};
    static PyMethodDef functions[] = {
        {"undo_step", undo_step, METH_VARARGS, NULL},
        {"crc32c", crc32c, METH_VARARGS, NULL},
        {"read_block_header", block_header, METH_VARARGS, NULL},
        {0},
    };
    if (!(decoder_type = add_type(module, &spec)) || add_deliveries(module)) return -1;
    return PyModule_AddFunctions(module, functions);
}
