/* Reads users' numbers, arrays and nests, as convert.py and nests.py do, without copying them. */
#include "steps.h"

/* NumPy calls an int64 'l' or 'q', by platform and by origin. 0 is any kind that we do not store. */
static char kind_of(const Py_buffer *view) {
    const char *format = view->format;
    if (format[0] == 'Z' && format[1] && !format[2])
        return format[1] == 'f' ? 'F' : format[1] == 'd' ? 'D' : 0;
    switch (format[0] && !format[1] ? format[0] : 0) {
    case 'l': return view->itemsize == 8 ? 'q' : 'i';
    case 'L': return view->itemsize == 8 ? 'Q' : 'I';
    case '?': case 'b': case 'B': case 'h': case 'H': case 'i': case 'I': case 'q': case 'Q':
    case 'e': case 'f': case 'd': return format[0];
    default: return 0;
    }
}

static int read_number(PyObject *object, Value *value) {
    int is_over = 0;
    if (PyFloat_CheckExact(object))
        value->kind = PYTHON_FLOAT, value->number = PyFloat_AsDouble(object);
    else if (PyBool_Check(object)) value->kind = PYTHON_BOOL, value->number = object == Py_True;
    else if (!PyLong_CheckExact(object)) return 0;
    else {
        value->kind = PYTHON_INT, value->integer = PyLong_AsLongLongAndOverflow(object, &is_over);
        value->number = (double)value->integer;
    }
    value->view.obj = NULL, value->ndim = 0;
    return !is_over;
}

static int read_array(const Reader *reader, PyObject *object, Value *value) {
    int is_array = (PyObject *)Py_TYPE(object) == reader->array_type;
    if (!is_array && !PyObject_TypeCheck(object, (PyTypeObject *)reader->scalar_type)) return 0;
    if (PyObject_GetBuffer(object, &value->view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0)
        return PyErr_Clear(), 0;
    value->kind = kind_of(&value->view), value->ndim = value->view.ndim;
    if (value->kind && (is_array || !value->ndim)) return 1; /* some scalars show their bytes */
    return PyBuffer_Release(&value->view), 0;
}

#define CALL(function, object) PyObject_CallFunctionObjArgs(function, object, NULL)

Value *read_value(Reader *reader, PyObject *object) {
    Value *value = &reader->values[reader->count];
    if (object == Py_None) return NULL;
    if (!read_number(object, value) && !read_array(reader, object, value)) {
        PyObject *plain = CALL(reader->to_plain, object);
        int is_read = plain && read_array(reader, plain, value);
        Py_XDECREF(plain);
        if (!is_read) return NULL;
    }
    return reader->count++, value;
}

void release_from(Reader *reader, int64_t first) {
    while (reader->count > first)
        if (reader->values[--reader->count].view.obj)
            PyBuffer_Release(&reader->values[reader->count].view);
}

#define CAST(type, from) { type v = (type)(from); memcpy(value->cast, &v, sizeof v); return 1; }

/* False unless the number stays the same, as then there is something to warn of or to refuse. */
static int cast_number(Value *value, char kind) {
    int is_int = value->kind == PYTHON_INT;
    double number = value->number;
    if (value->kind == PYTHON_BOOL && kind == '?') CAST(uint8_t, number)
    if (is_int && kind == 'q') CAST(int64_t, value->integer)
    if (is_int && kind == 'i' && number >= INT32_MIN && number <= INT32_MAX)
        CAST(int32_t, value->integer)
    if (is_int && fabs(number) >= 0x1p53) return 0;
    if (kind == 'd') CAST(double, number)
    if (kind == 'f' && fabs(number) <= FLT_MAX && (float)number == number) CAST(float, number)
    return 0;
}

static int fit(Value *value, const Node *node, int64_t rows) {
    const Py_buffer *like = &node->like;
    value->stride = 0;
    if (!value->view.obj)
        return value->data = value->cast, !like->ndim && cast_number(value, node->kind);
    value->data = value->view.buf;
    if (value->kind != node->kind) return 0;
    if (!value->ndim) return !like->ndim;
    int first = rows != ONE;
    if (value->ndim != first + like->ndim || (first && value->view.shape[0] != rows)) return 0;
    value->stride = like->len;
    return !like->ndim ||
           !memcmp(value->view.shape + first, like->shape, like->ndim * sizeof(Py_ssize_t));
}

/* Returns the node after this one's last descendant. */
static const Node *read_node(Reader *reader, const Node *node, PyObject *object, int64_t rows) {
    if (node->container == ARRAY) {
        PyObject *own = node->to_bits == Py_None ? Py_NewRef(object) : CALL(node->to_bits, object);
        Value *value = own ? read_value(reader, own) : NULL;
        Py_XDECREF(own);
        return value && fit(value, node, rows) ? node + 1 : NULL;
    }
    int is_dict = node->container == DICT;
    if (!is_dict && !PyTuple_Check(object)) return NULL;
    int is_plain = is_dict ? PyDict_CheckExact(object) : PyTuple_CheckExact(object);
    if (!(object = is_plain ? Py_NewRef(object) : CALL(reader->to_plain, object))) return NULL;
    int fits = is_dict ? PyDict_CheckExact(object) && PyDict_Size(object) == node->children
                       : PyTuple_CheckExact(object) && PyTuple_Size(object) == node->children;
    const Node *next = fits ? node + 1 : NULL;
    for (int64_t i = 0; i < node->children && next; i++) {
        PyObject *child = Py_XNewRef(is_dict ? PyDict_GetItemWithError(object, next->key)
                                             : PyTuple_GetItem(object, i));
        next = child ? read_node(reader, next, child, rows) : NULL;
        Py_XDECREF(child);
    }
    Py_DECREF(object);
    return next;
}

Value *read_nest(Reader *reader, const Nest *nest, PyObject *object, int64_t rows) {
    Value *first = &reader->values[reader->count];
    return read_node(reader, nest->nodes, object, rows) ? first : NULL;
}

/* `nodes` are from fast_path.nodes_of. After a failure too, the nest must be freed. */
int compile_nest(Nest *nest, PyObject *nodes) {
    int64_t count = PyList_Size(nodes), missing = 1;
    if (count < 0) return 0;
    nest->nodes = calloc(count + 1, sizeof(Node)), nest->sizes = calloc(count + 1, sizeof(int64_t));
    if (!nest->nodes || !nest->sizes) return PyErr_NoMemory(), 0;
    for (; nest->node_count < count && missing > 0; nest->node_count++) {
        Node *node = &nest->nodes[nest->node_count];
        PyObject *key, *like, *to_bits;
        if (!PyArg_ParseTuple(PyList_GetItem(nodes, nest->node_count), "iOiOO", &node->container,
                              &key, &node->children, &like, &to_bits))
            return 0;
        if (node->container == ARRAY) {
            if (PyObject_GetBuffer(like, &node->like, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) return 0;
            node->kind = kind_of(&node->like), node->children = 0;
            nest->row_bytes += nest->sizes[nest->arrays++] = node->like.len;
        }
        node->key = Py_NewRef(key), node->to_bits = Py_NewRef(to_bits), missing += node->children - 1;
    }
    return nest->node_count == count && !missing;
}

void free_nest(Nest *nest) {
    for (Node *node = nest->nodes; node && node < nest->nodes + nest->node_count; node++) {
        PyBuffer_Release(&node->like);
        Py_XDECREF(node->key), Py_XDECREF(node->to_bits);
    }
    free(nest->nodes), free(nest->sizes);
}

void copy_rows(const Nest *nest, const Value *arrays, int64_t first, int64_t count, uint8_t *to) {
    if (nest->arrays == 1 && arrays->stride) {
        memcpy(to, arrays->data + first * nest->row_bytes, count * nest->row_bytes);
        return;
    }
    for (int64_t row = first; row < first + count; row++)
        for (int64_t i = 0; i < nest->arrays; to += nest->sizes[i++])
            memcpy(to, arrays[i].data + row * arrays[i].stride, nest->sizes[i]);
}
