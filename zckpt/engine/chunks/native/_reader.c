/* `batch.h`, for Python: checks the arguments, and runs the batch without the GIL. This module is optional. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "batch.h"

/* No offset or length comes near this, and sums of a few such numbers cannot overflow. */
#define LARGEST ((int64_t)1 << 60)

static Features features;

/* The targets of all jobs, and the buffers that keep their memory alive. */
typedef struct {
    Target *targets;
    Py_buffer *views;
    size_t count;
} Targets;

static bool refuse(const char *why)
{
    PyErr_SetString(PyExc_ValueError, why);
    return false;
}

static bool has_contiguous_rows(const Py_buffer *view)
{
    Py_ssize_t stride = view->itemsize;

    for (int axis = view->ndim - 1; axis > 0; axis--) {
        if (view->shape[axis] > 1 && view->strides[axis] != stride)
            return false;
        stride *= view->shape[axis];
    }
    return view->ndim > 0;
}

/* With a `file_stride` of 0 the array is one row. Otherwise its first axis counts the rows. */
static bool describe_target(Target *target, const Py_buffer *view, int64_t first, int64_t file_stride)
{
    if (!view->len || first < -LARGEST || first > LARGEST)
        return refuse("a target is empty, or out of range");
    if (file_stride ? !has_contiguous_rows(view) : !PyBuffer_IsContiguous(view, 'C'))
        return refuse("a target's rows must be contiguous");
    if (file_stride)
        *target = (Target){first, file_stride, view->len / view->shape[0], view->shape[0], view->buf, view->strides[0]};
    else
        *target = (Target){first, view->len, view->len, 1, view->buf, 0};
    if (target->file_stride < target->row_bytes || target->file_stride > LARGEST / target->rows)
        return refuse("a target's rows overlap, or are out of range");
    return true;
}

/* Also after a failure, `release_targets` must follow. */
static bool parse_targets(PyObject *list, Targets *all)
{
    Py_ssize_t count = PyList_Size(list);

    all->targets = PyMem_Calloc(count, sizeof(Target));
    all->views = PyMem_Calloc(count, sizeof(Py_buffer));
    if (!all->targets || !all->views)
        return PyErr_NoMemory() != NULL;
    for (Py_ssize_t at = 0; at < count; at++) {
        PyObject *item = PyList_GetItem(list, at), *array;
        long long first, file_stride;
        if (!item || !PyArg_ParseTuple(item, "OLL", &array, &first, &file_stride))
            return false;
        if (PyObject_GetBuffer(array, &all->views[at], PyBUF_STRIDED) < 0)
            return false;
        all->count++;
        if (!describe_target(&all->targets[at], &all->views[at], first, file_stride))
            return false;
    }
    return true;
}

static void release_targets(Targets *all)
{
    for (size_t at = 0; at < all->count; at++)
        PyBuffer_Release(&all->views[at]);
    PyMem_Free(all->views);
    PyMem_Free(all->targets);
}

/* Each job takes the next few of the targets. This also counts the blocks. */
static bool parse_jobs(PyObject *list, const Targets *all, Batch *batch, int64_t *blocks)
{
    int64_t block = batch->block;
    size_t taken = 0;

    batch->job_count = PyList_Size(list);
    batch->jobs = PyMem_Calloc(batch->job_count, sizeof(Job));
    if (!batch->jobs)
        return PyErr_NoMemory() != NULL;
    for (size_t at = 0; at < batch->job_count; at++) {
        PyObject *item = PyList_GetItem(list, at);
        long long offset, length;
        Py_ssize_t count;
        int fd;
        if (!item || !PyArg_ParseTuple(item, "iLLn", &fd, &offset, &length, &count))
            return false;
        if (offset < 0 || offset > LARGEST || length < 1 || length > INT32_MAX || (size_t)count > all->count - taken)
            return refuse("a job's offset, length or count of targets is out of range");
        if (!batch->wide_from && (length - 1) % block + 1 < XXH3_SHORTEST)
            return refuse("a block is too short for this XXH3");
        batch->jobs[at] = (Job){fd, offset, length, all->targets + taken, count, NULL};
        taken += count;
        *blocks += (length - 1) / block + 1;
    }
    return true;
}

static PyObject *digests_of(Batch *batch, int64_t blocks, bool may_map)
{
    PyObject *digests = PyBytes_FromStringAndSize(NULL, blocks * digest_bytes(batch));

    if (!digests)
        return NULL;
    batch->digests = (uint8_t *)PyBytes_AsString(digests);
    bool is_mapped = may_map && map_jobs(batch);
    PyThreadState *thread = PyEval_SaveThread();
    bool is_whole = is_mapped ? run_guarded(batch) : run_batch(batch);
    if (is_mapped)
        unmap_jobs(batch);
    PyEval_RestoreThread(thread);
    if (is_mapped)
        end_guard();
    if (is_whole)
        return digests;
    Py_DECREF(digests);
    return Py_NewRef(Py_None);
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *jobs, *targets, *digests = NULL;
    Py_ssize_t block;
    Py_buffer scratch;
    int wide_from, may_map;

    if (!PyArg_ParseTuple(arguments, "O!O!niw*p", &PyList_Type, &jobs, &PyList_Type, &targets, &block, &wide_from,
                          &scratch, &may_map))
        return NULL;
    Batch batch = {.block = block, .wide_from = wide_from, .scratch = scratch.buf, .scratch_bytes = scratch.len};
    Targets all = {0};
    int64_t blocks = 0;

    if (block < 1 || block > scratch.len)
        refuse("a block has at least one byte, and fits into the scratch");
    else if (wide_from && !sha256_can_run(features, wide_from))
        refuse("this processor cannot run that kernel");
    else if (parse_targets(targets, &all) && parse_jobs(jobs, &all, &batch, &blocks))
        digests = digests_of(&batch, blocks, may_map);
    PyMem_Free(batch.jobs);
    release_targets(&all);
    PyBuffer_Release(&scratch);
    return digests;
}

static PyObject *worth_mapping(PyObject *Py_UNUSED(module), PyObject *argument)
{
    const char *path = PyBytes_AsString(argument);

    if (!path)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool is_worth = is_worth_mapping(path);
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(is_worth);
}

static PyMethodDef methods[] = {
    {"run", run, METH_VARARGS,
     "run(jobs, targets, block_size, wide_from, scratch, may_map): the blocks' digests, or None if a read failed.\n\n"
     "A job is (fd, offset, length, count of targets), and a target is (array, first, file_stride)."},
    {"is_worth_mapping", worth_mapping, METH_O, "is_worth_mapping(path): whether to pass may_map for files there."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "zckpt.engine.chunks.native._reader",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__reader(void)
{
    features = cpu_features();
    if (!features.avx2) {
        PyErr_SetString(PyExc_ImportError, "this processor has no AVX2");
        return NULL;
    }
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntMacro(module, XXH3_SHORTEST) < 0)
        Py_CLEAR(module);
    return module;
}
