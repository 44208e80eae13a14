/* Reads many ranges of files in one call, without the GIL. twin.py specifies it. */
#include "buffers.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

enum { CUT_SHORT = -1 };

typedef struct { const int64_t *offsets, *sizes; int64_t count; volatile int64_t *progress; } Ranges;

static void advise(int file, Ranges ranges) {
    for (int64_t i = 0; i < ranges.count; i++, ++*ranges.progress) {
#if defined(POSIX_FADV_WILLNEED)
        posix_fadvise(file, ranges.offsets[i], ranges.sizes[i], POSIX_FADV_WILLNEED);
#elif defined(F_RDADVISE)
        fcntl(file, F_RDADVISE, &(struct radvisory){ranges.offsets[i], (int)ranges.sizes[i]});
#endif
    }
}

/* Returns 0, CUT_SHORT or an errno. */
static int read_all(int file, Ranges ranges, uint8_t **out) {
#if defined(POSIX_FADV_RANDOM)
    posix_fadvise(file, 0, 0, POSIX_FADV_RANDOM); /* nothing more is to be read ahead */
#endif
    for (int64_t i = 0; i < ranges.count; i++, ++*ranges.progress)
        for (int64_t done = 0, size = ranges.sizes[i]; done < size;) {
            ssize_t count = pread(file, *out, size - done, ranges.offsets[i] + done);
            if (count > 0) done += count, *out += count;
            else if (!count) return CUT_SHORT;
            else if (errno != EINTR) return errno;
        }
    return 0;
}

/* As `read_all`, with the file at fault in *at. One file is open at a time, however many there are. */
static int read_files(const char **paths, const int64_t *counts, int64_t files, Ranges all,
                      uint8_t *out, int64_t *at) {
    for (int is_reading = 0; is_reading < 2; is_reading++) {
        Ranges own = all;
        for (*at = 0; *at < files; own.offsets += own.count, own.sizes += own.count, ++*at) {
            int file, failure = 0;
            while ((file = open(paths[*at], O_RDONLY | O_CLOEXEC)) < 0)
                if (errno != EINTR) return errno;
            own.count = counts[*at];
            if (is_reading) failure = read_all(file, own, &out);
            else advise(file, own);
            close(file);
            if (failure) return failure;
        }
    }
    return 0;
}

static int add_up_to(const int64_t *values, int64_t count, int64_t total) {
    for (int64_t i = 0; i < count; total -= values[i++])
        if (values[i] < 0 || values[i] > total) return 0;
    return !total;
}

static PyObject *py_read_ranges(PyObject *self, PyObject *args) {
    PyObject *names;
    Py_buffer counts, offsets, sizes, out, progress;
    if (!PyArg_ParseTuple(args, "O!y*y*y*w*w*", &PyList_Type, &names, &counts, &offsets, &sizes, &out,
                          &progress))
        return NULL;
    int64_t files = COUNT(counts), at = 0;
    PyObject *encoded = PyList_New(files), *result = NULL;
    const char **paths = malloc((files + 1) * sizeof(char *));
    Problem problem = encoded && paths ? NULL : NO_MEMORY;
    if (PyList_Size(names) != files || offsets.len != sizes.len || !COUNT(progress) ||
        !add_up_to(counts.buf, files, COUNT(sizes)) || !add_up_to(sizes.buf, COUNT(sizes), out.len))
        problem = "the arguments' lengths do not agree";
    for (int64_t i = 0; i < files && !problem; i++) {
        PyObject *path;
        if (!PyUnicode_FSConverter(PyList_GetItem(names, i), &path)) problem = "a path is no text";
        else PyList_SetItem(encoded, i, path), paths[i] = PyBytes_AsString(path);
    }
    if (!problem) {
        int failure;
        Ranges all = {offsets.buf, sizes.buf, COUNT(sizes), progress.buf};
        RUN(1, failure = read_files(paths, counts.buf, files, all, out.buf, &at));
        if (failure > 0) errno = failure, PyErr_SetFromErrnoWithFilename(PyExc_OSError, paths[at]);
        else result = PyLong_FromLongLong(failure ? at : -1);
    }
    free(paths);
    Py_XDECREF(encoded);
    RELEASE(&counts, &offsets, &sizes, &out, &progress);
    return problem ? raise_problem(problem) : result;
}

static PyMethodDef methods[] = {
    {"read_ranges", py_read_ranges, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return named_c(PyModule_Create(&definition)); }
