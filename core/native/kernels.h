#include "python/python.h"

PyObject *read_tls(PyObject *module, PyObject *arguments);
