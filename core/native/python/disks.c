/* `Disk`, through which Python sets up a disk cache, looks after it, and hears from it. */
#include "python/executor.h"

#include "disk/disk.h"

typedef struct {
    NATIVE_HEAD
    Disk *disk;
} DiskObject;

/* NULL after an exception. */
static Disk *disk_of(PyObject *self) { return check_own(self) ? ((DiskObject *)self)->disk : NULL; }

static PyObject *disk_create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    const char *directory, *realm, *url, *prefix;
    long long capacity;
    double timeout;
    if (!PyArg_ParseTuple(
            arguments, "ysyyLd", &directory, &realm, &url, &prefix, &capacity, &timeout
        ))
        return NULL;
    DiskObject *self = new_native(type);
    if (self) self->disk = disk_new(directory, realm, url, prefix, GREATER(0, capacity), timeout);
    return (PyObject *)self;
}

static void disk_free(PyObject *self) {
    if (!is_inherited(self)) disk_release(((DiskObject *)self)->disk);
    free_object(self);
}

static PyObject *serve(PyObject *self, PyObject *arguments) {
    SourceObject *given;
    Disk *disk = disk_of(self);
    if (!disk || !PyArg_ParseTuple(arguments, "O!", source_type, &given)) return NULL;
    executor_lock();
    if (!given->source->disk) given->source->disk = disk_hold(disk);
    executor_unlock();
    Py_RETURN_NONE;
}

static PyObject *forget(PyObject *self, PyObject *given) {
    Disk *disk = disk_of(self);
    const char *key = disk ? PyBytes_AsString(given) : NULL;
    if (!key) return NULL;
    executor_lock();
    confirm(&disk->confirmations, key, "", monotonic());
    executor_unlock();
    Py_RETURN_NONE;
}

static PyObject *set_capacity(PyObject *self, PyObject *given) {
    Disk *disk = disk_of(self);
    const long long capacity = disk ? PyLong_AsLongLong(given) : 0;
    if (PyErr_Occurred()) return NULL;
    disk->extents.capacity = GREATER(0, capacity);
    Py_RETURN_NONE;
}

static PyObject *note_silence(PyObject *self, PyObject *nothing) {
    Disk *disk = disk_of(self);
    if (!disk) return NULL;
    executor_lock();
    disk_note_silence(disk, DISK_WRITE);
    executor_unlock();
    Py_RETURN_NONE;
}

static PyObject *status(PyObject *self, PyObject *nothing) {
    Disk *disk = disk_of(self);
    if (!disk) return NULL;
    executor_lock();
    const long long hit_bytes = disk->hit_bytes, errors = disk->errors;
    const bool is_suspended =
        disk_is_suspended(disk, DISK_READ) || disk_is_suspended(disk, DISK_WRITE);
    const char *action = disk->failed_action == DISK_READ ? "read" : "write";
    const Fault fault = disk->last_fault;
    executor_unlock();
    const Extents *extents = &disk->extents;
    return Py_BuildValue(
        "LLLLLNsN", hit_bytes, errors, (long long)extents->damaged, (long long)extents->used,
        (long long)extents->capacity, PyBool_FromLong(is_suspended), action,
        PyUnicode_DecodeFSDefault(fault.text)
    );
}

static PyObject *take_news(PyObject *self, PyObject *nothing) {
    Disk *disk = disk_of(self);
    if (!disk) return NULL;
    executor_lock();
    const long long errors = disk->errors;
    Text steps = disk->steps;
    disk->steps = (Text){0};
    executor_unlock();
    Text warnings = extents_take_warnings(&disk->extents);
    PyObject *news = Py_BuildValue(
        "Ly#y#", errors, text_string(&warnings), (Py_ssize_t)warnings.size, text_string(&steps),
        (Py_ssize_t)steps.size
    );
    text_free(&warnings);
    text_free(&steps);
    return news;
}

/* The rest waits for the disk, without the interpreter's lock. */

static PyObject *claim(PyObject *self, PyObject *nothing) {
    Disk *disk = disk_of(self);
    bool is_claimed, is_mistake;
    Fault fault;
    if (!disk) return NULL;
    Py_BEGIN_ALLOW_THREADS
    is_claimed = index_claim_folder(&disk->extents.writer, &is_mistake, &fault);
    Py_END_ALLOW_THREADS
    return PyUnicode_DecodeFSDefault(!is_claimed && is_mistake ? fault.text : "");
}

static PyObject *trim(PyObject *self, PyObject *nothing) {
    Disk *disk = disk_of(self);
    Fault fault;
    if (!disk) return NULL;
    Py_BEGIN_ALLOW_THREADS
    const double began = monotonic();
    executor_lock();
    if (!disk_is_suspended(disk, DISK_WRITE)) {
        executor_unlock();
        const bool is_trimmed = extents_trim(&disk->extents, &fault);
        executor_lock();
        disk_note_return(disk, DISK_WRITE, began, is_trimmed ? NULL : &fault);
    }
    executor_unlock();
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *drop_below(PyObject *self, PyObject *given) {
    Disk *disk = disk_of(self);
    const char *key = disk ? PyBytes_AsString(given) : NULL;
    bool is_dropped;
    Fault fault;
    if (!key) return NULL;
    Text name = disk_name(disk, key);
    Py_BEGIN_ALLOW_THREADS
    is_dropped = extents_drop_below(&disk->extents, (Slice){name.data, name.size}, &fault);
    Py_END_ALLOW_THREADS
    text_free(&name);
    return is_dropped ? Py_NewRef(Py_None) : raise_fault(&fault);
}

static PyObject *usage(PyObject *self, PyObject *nothing) {
    Disk *disk = disk_of(self);
    bool is_read;
    Usage found;
    Fault fault;
    if (!disk) return NULL;
    Py_BEGIN_ALLOW_THREADS
    is_read = extents_usage(&disk->extents, &found, &fault);
    Py_END_ALLOW_THREADS
    if (!is_read) return raise_fault(&fault);
    return Py_BuildValue(
        "LLL", (long long)found.used, (long long)found.capacity, (long long)found.objects
    );
}

static PyObject *clear(PyObject *self, PyObject *nothing) {
    Disk *disk = disk_of(self);
    bool is_cleared;
    Fault fault;
    if (!disk) return NULL;
    Py_BEGIN_ALLOW_THREADS
    index_close(&disk->extents.reader);
    is_cleared = index_clear(&disk->extents.writer, &fault);
    Py_END_ALLOW_THREADS
    return is_cleared ? Py_NewRef(Py_None) : raise_fault(&fault);
}

static PyObject *close_index(PyObject *self, PyObject *nothing) {
    Disk *disk = disk_of(self);
    if (!disk) return NULL;
    Py_BEGIN_ALLOW_THREADS
    index_close(&disk->extents.reader);
    index_close(&disk->extents.writer);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

int add_disks(PyObject *module) {
    static PyMethodDef methods[] = {
        {"serve", serve, METH_VARARGS, NULL},
        {"forget", forget, METH_O, NULL},
        {"set_capacity", set_capacity, METH_O, NULL},
        {"note_silence", note_silence, METH_NOARGS, NULL},
        {"status", status, METH_NOARGS, NULL},
        {"take_news", take_news, METH_NOARGS, NULL},
        {"claim", claim, METH_NOARGS, NULL},
        {"trim", trim, METH_NOARGS, NULL},
        {"drop_below", drop_below, METH_O, NULL},
        {"usage", usage, METH_NOARGS, NULL},
        {"clear", clear, METH_NOARGS, NULL},
        {"close", close_index, METH_NOARGS, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, disk_create}, {Py_tp_dealloc, disk_free}, {Py_tp_methods, methods}, {0}
    };
    static PyType_Spec spec = {"arrayfs.core.native.Disk", sizeof(DiskObject), 0, 0, slots};
    index_handle_forks();
    if (PyModule_AddStringConstant(module, "DISK_FOLDER", DISK_FOLDER)) return -1;
    return add_type(module, &spec) ? 0 : -1;
}
