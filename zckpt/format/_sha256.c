/* The SHA-256 of `hashes/`, for Python. This module is optional: without it, `digests.py` uses hashlib. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "hashes/hashes.h"

/* Below this size, handing over the GIL costs more than the hash. */
#define LONG_BYTES 8192
#define BLOCKS_AT_ONCE (4 * WIDE_LANES)

static Features features;

static void hash_blocks(const uint8_t *data, size_t length, size_t block, int wide_from, uint8_t *copy, uint8_t *out)
{
    Message messages[BLOCKS_AT_ONCE];
    size_t done = 0;

    while (done < length) {
        size_t count = 0;
        while (done < length && count < BLOCKS_AT_ONCE) {
            size_t size = least(block, length - done);
            messages[count++] = (Message){data + done, size, copy ? copy + done : NULL, out};
            done += size;
            out += SHA256_BYTES;
        }
        sha256_many(messages, count, wide_from);
    }
}

static PyObject *digests(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    Py_buffer data, copy = {0};
    Py_ssize_t block;
    int wide_from;
    PyObject *found = NULL;

    if (!PyArg_ParseTuple(arguments, "y*ni|w*", &data, &block, &wide_from, &copy))
        return NULL;
    if (block < 1)
        PyErr_SetString(PyExc_ValueError, "a block has at least one byte");
    else if (copy.obj && copy.len != data.len)
        PyErr_SetString(PyExc_ValueError, "the copy must be as long as the data");
    else if (!sha256_can_run(features, wide_from))
        PyErr_SetString(PyExc_ValueError, "this processor cannot run that kernel");
    else
        found = PyBytes_FromStringAndSize(NULL, (data.len / block + (data.len % block > 0)) * SHA256_BYTES);
    if (found) {
        uint8_t *out = (uint8_t *)PyBytes_AsString(found);
        PyThreadState *thread = data.len < LONG_BYTES ? NULL : PyEval_SaveThread();
        hash_blocks(data.buf, data.len, block, wide_from, copy.buf, out);
        if (thread)
            PyEval_RestoreThread(thread);
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&copy);
    return found;
}

static PyMethodDef methods[] = {
    {"digests", digests, METH_VARARGS, "digests(data, block_size, wide_from[, copy]): each block's, end to end."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "zckpt.format._sha256", .m_methods = methods};

PyMODINIT_FUNC PyInit__sha256(void)
{
    features = cpu_features();
    if (!features.sha && !features.avx512) {
        PyErr_SetString(PyExc_ImportError, "this processor has neither the SHA instructions nor AVX-512");
        return NULL;
    }
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddObjectRef(module, "HAS_NARROW", features.sha ? Py_True : Py_False) < 0 ||
                   PyModule_AddObjectRef(module, "HAS_WIDE", features.avx512 ? Py_True : Py_False) < 0))
        Py_CLEAR(module);
    return module;
}
