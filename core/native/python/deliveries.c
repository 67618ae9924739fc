/* The type `Delivery`. */
#include "codecs/delivery.h"
#include "python/arguments.h"

typedef struct {
    PyObject_HEAD
    Delivery delivery;
} DeliveryObject;

static PyTypeObject *delivery_type;

bool require(bool holds, const char *problem) {
    if (!holds) PyErr_SetString(PyExc_ValueError, problem);
    return holds;
}

bool read_numbers(PyObject *tuple, int64_t least, int64_t *numbers, int *count) {
    const Py_ssize_t size = PyTuple_Size(tuple);
    if (size < 0 || !require(size <= MOST_RANK, "too many axes")) return false;
    for (*count = 0; *count < size; ++*count) {
        numbers[*count] = PyLong_AsLongLong(PyTuple_GetItem(tuple, *count));
        if (PyErr_Occurred() || !require(numbers[*count] >= least, "a number is too small"))
            return false;
    }
    return true;
}

bool hold_destination(
    PyObject *array, const Delivery *delivery, const int64_t *shape, int rank, Py_buffer *buffer,
    View *view
) {
    if (!hold_view(array, true, buffer, view)) return false;
    bool fits = view->rank == rank && (size_t)buffer->itemsize == delivery->output_size;
    for (int axis = 0; fits && axis < rank; axis++) {
        const int64_t factor = delivery_factor(delivery, axis);
        fits = view->shape[axis] == shape[axis] / factor + (shape[axis] % factor > 0);
    }
    if (!fits) PyBuffer_Release(buffer);
    return require(fits, "the destination has the wrong shape or type");
}

const Delivery *delivery_of(PyObject *object) {
    if (Py_IS_TYPE(object, delivery_type)) return &((DeliveryObject *)object)->delivery;
    PyErr_SetString(PyExc_TypeError, "a Delivery is needed");
    return NULL;
}

static PyObject *wrap(const Delivery *delivery) {
    DeliveryObject *object = PyObject_New(DeliveryObject, delivery_type);
    if (object) object->delivery = *delivery;
    return (PyObject *)object;
}

static PyObject *new_copy(PyObject *module, PyObject *given) {
    const size_t size = PyLong_AsSize_t(given);
    return PyErr_Occurred() ? NULL : wrap(&(Delivery){size, size});
}

static PyObject *new_cast(PyObject *module, PyObject *arguments) {
    const char *source, *target;
    Delivery delivery;
    if (!PyArg_ParseTuple(arguments, "ss", &source, &target)) return NULL;
    return choose_cast(&delivery, source, target) ? wrap(&delivery) : Py_NewRef(Py_None);
}

static PyObject *new_reduction(PyObject *module, PyObject *arguments) {
    const char *type, *method;
    PyObject *factors;
    Delivery delivery = {0};
    if (!PyArg_ParseTuple(arguments, "sOs", &type, &factors, &method)) return NULL;
    if (!read_numbers(factors, 1, delivery.factors, &delivery.rank)) return NULL;
    return choose_reduction(&delivery, type, method) ? wrap(&delivery) : Py_NewRef(Py_None);
}

static PyObject *run(PyObject *self, PyObject *arguments) {
    const Delivery *delivery = delivery_of(self);
    PyObject *values, *out;
    Py_buffer source, target;
    View from, to;
    Fault fault;
    if (!PyArg_ParseTuple(arguments, "OO", &values, &out)) return NULL;
    if (!hold_view(values, false, &source, &from)) return NULL;
    bool ok = require((size_t)source.itemsize == delivery->input_size, "the wrong type") &&
              hold_destination(out, delivery, from.shape, from.rank, &target, &to);
    if (ok) {
        Py_BEGIN_ALLOW_THREADS
        ok = deliver(delivery, &from, &to, &fault);
        Py_END_ALLOW_THREADS
        PyBuffer_Release(&target);
        if (!ok) raise_fault(&fault);
    }
    PyBuffer_Release(&source);
    return ok ? Py_NewRef(Py_None) : NULL;
}

int add_deliveries(PyObject *module) {
    static PyMethodDef methods[] = {{"deliver", run, METH_VARARGS, NULL}, {0}};
    static PyType_Slot slots[] = {{Py_tp_dealloc, free_object}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {
        "arrayfs.core.native.Delivery", sizeof(DeliveryObject), 0,
        Py_TPFLAGS_DISALLOW_INSTANTIATION, slots
    };
    static PyMethodDef functions[] = {
        {"new_copy", new_copy, METH_O, NULL},
        {"new_cast", new_cast, METH_VARARGS, NULL},
        {"new_reduction", new_reduction, METH_VARARGS, NULL},
        {0},
    };
    if (!(delivery_type = add_type(module, &spec))) return -1;
    return PyModule_AddFunctions(module, functions);
}
