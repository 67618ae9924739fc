/* `Exchange`. Its waits release the interpreter's lock. */
#include "python/executor.h"

#include "http/exchange.h"
#include "python/arguments.h"

typedef struct {
    NATIVE_HEAD
    Source *source; /* NULL unless it has started. */
    char method[16];
    Py_buffer *buffers; /* The pieces of the body that were given last. */
    Slice *pieces;
    Py_ssize_t held;
    Exchange exchange;
} ExchangeObject;

PyObject *reply_tuple(const Transfer *transfer, Slice body) {
    return Py_BuildValue(
        "iy#yy#", transfer->status, text_string(&transfer->head), (Py_ssize_t)transfer->head.size,
        text_string(&transfer->url), body.data, (Py_ssize_t)body.size
    );
}

static void release_pieces(ExchangeObject *self) {
    while (self->held) PyBuffer_Release(&self->buffers[--self->held]);
    free(self->buffers);
    free(self->pieces);
}

static bool give_pieces(ExchangeObject *self, PyObject *pieces) {
    Exchange *exchange = &self->exchange;
    const Py_ssize_t count = PyTuple_Size(pieces);
    if (count < 0 || !require(exchange->sent == exchange->given, "it is still sending"))
        return false;
    release_pieces(self);
    self->buffers = allocate_small((count + 1) * sizeof *self->buffers);
    self->pieces = allocate_small((count + 1) * sizeof *self->pieces);
    int64_t size = 0;
    for (; self->held < count; self->held++) {
        Py_buffer *buffer = &self->buffers[self->held];
        if (PyObject_GetBuffer(PyTuple_GetItem(pieces, self->held), buffer, PyBUF_SIMPLE))
            return false;
        self->pieces[self->held] = (Slice){buffer->buf, buffer->len};
        size += buffer->len;
    }
    const int64_t missing = GREATER(exchange->transfer.upload_size, 0) - exchange->given;
    if (!require(size <= missing && (size || !missing), "the body is not of its stated size"))
        return false;
    exchange_send(exchange, self->pieces, size);
    return true;
}

static PyObject *exchange_create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    SourceObject *given;
    PyObject *headers, *pieces;
    const char *method, *url;
    long long upload_size, counted;
    Py_ssize_t limit;
    int follows, is_listing;
    double reissue_seconds;
    if (!PyArg_ParseTuple(
            arguments, "O!syO!LOpnLdp", source_type, &given, &method, &url, &PyList_Type, &headers,
            &upload_size, &pieces, &follows, &limit, &counted, &reissue_seconds, &is_listing
        ) ||
        !check_own(given))
        return NULL;
    Source *source = given->source;
    if (!source->client || limit < 0) return PyErr_Format(PyExc_ValueError, "no such exchange");
    ExchangeObject *self = new_native(type);
    if (!self) return NULL;
    Transfer *transfer = &self->exchange.transfer;
    transfer->client = source->client;
    transfer->method = strncpy(self->method, method, sizeof self->method - 1);
    transfer->upload_size = upload_size;
    transfer->follows_redirects = follows;
    if (reissue_seconds)
        transfer->stalls = is_listing ? &source->listing_stalls : &source->object_stalls;
    transfer->reissue_until = monotonic() + reissue_seconds;
    text_add_string(&transfer->url, url);
    for (Py_ssize_t at = 0; at < PyList_Size(headers) && !PyErr_Occurred(); at++) {
        const char *line = PyBytes_AsString(PyList_GetItem(headers, at));
        if (line) transfer_add_header(transfer, line);
    }
    self->exchange.limit = limit;
    self->exchange.counted = counted;
    if (!PyErr_Occurred() && give_pieces(self, pieces) && exchange_start(&self->exchange)) {
        self->source = source_hold(source);
        return (PyObject *)self;
    }
    Py_DECREF(self);
    if (PyErr_Occurred()) return NULL;
    return raise_fault(
        &(Fault){STORE_FAILED, "the process has no room for another thread or descriptor"}
    );
}

static void exchange_free(ExchangeObject *self) {
    if (!is_inherited(self)) {
        if (self->source) {
            exchange_cancel(&self->exchange);
            while (!exchange_wait(&self->exchange, 1, false)) continue;
            executor_lock();
            self->source->health.requests += self->exchange.transfer.reissues;
            self->source->health.retries += self->exchange.transfer.reissues;
            executor_unlock();
            pthread_cond_destroy(&self->exchange.changed);
        }
        source_release(self->source);
        transfer_free(&self->exchange.transfer);
        text_free(&self->exchange.body);
    }
    release_pieces(self);
    free_object((PyObject *)self);
}

static PyObject *send_pieces(ExchangeObject *self, PyObject *pieces) {
    return give_pieces(self, pieces) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *wait_for_end(ExchangeObject *self, PyObject *given) {
    const double seconds = PyFloat_AsDouble(given);
    const Exchange *exchange = &self->exchange;
    bool has_ended;
    if (PyErr_Occurred()) return NULL;
    Py_BEGIN_ALLOW_THREADS
    has_ended = exchange_wait(&self->exchange, seconds, true);
    Py_END_ALLOW_THREADS
    if (!has_ended) Py_RETURN_NONE;
    const Slice body = {text_string(&exchange->body), exchange->body.size};
    return Py_BuildValue(
        "iyN", exchange->ending, exchange->transfer.cause.text,
        reply_tuple(&exchange->transfer, body)
    );
}

static PyObject *cancel(ExchangeObject *self, PyObject *nothing) {
    exchange_cancel(&self->exchange);
    Py_RETURN_NONE;
}

static PyObject *get_sent(ExchangeObject *self, void *nothing) {
    return PyLong_FromLongLong(self->exchange.sent);
}

static PyObject *get_received(ExchangeObject *self, void *nothing) {
    return PyLong_FromLongLong(self->exchange.received);
}

int add_exchanges(PyObject *module) {
    static PyMethodDef methods[] = {
        {"send", (PyCFunction)send_pieces, METH_O, NULL},
        {"wait", (PyCFunction)wait_for_end, METH_O, NULL},
        {"cancel", (PyCFunction)cancel, METH_NOARGS, NULL},
        {0},
    };
    static PyGetSetDef properties[] = {
        {"sent", (getter)get_sent}, {"received", (getter)get_received}, {0}
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, exchange_create},
        {Py_tp_dealloc, exchange_free},
        {Py_tp_methods, methods},
        {Py_tp_getset, properties},
        {0},
    };
    static PyType_Spec spec = {"arrayfs.core.native.Exchange", sizeof(ExchangeObject), 0, 0, slots};
    const bool failed = !add_type(module, &spec) || PyModule_AddIntMacro(module, COMPLETE) ||
                        PyModule_AddIntMacro(module, STOPPED) ||
                        PyModule_AddIntMacro(module, UNSENT) ||
                        PyModule_AddIntMacro(module, REFUSED);
    return -failed;
}
