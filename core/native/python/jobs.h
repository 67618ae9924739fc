/* `Job`: `job_setup.c` fills it in, and `jobs.c` follows it once it has started. */
#pragma once

#include "python/executor.h"

typedef struct {
    NATIVE_HEAD
    Job job;
    bool has_started;
    PyObject *held; /* A list of all that `job` points into. */
    Chunks chunks;
    Py_ssize_t codec_count;
    Py_buffer table, out;
    Value **decoded; /* For each task: what `place` has made, until `finish` hands it on. */
} JobObject;

PyObject *job_create(PyTypeObject *type, PyObject *arguments, PyObject *keywords);
PyObject *job_set_chunks(JobObject *self, PyObject *arguments);
PyObject *job_set_pattern(JobObject *self, PyObject *arguments);
PyObject *job_set_objects(JobObject *self, PyObject *arguments);
/* Free what those have made. */
void job_clear(JobObject *self);
