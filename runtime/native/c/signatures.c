// Step(target, kernel, buffers, ...): every buffer's type, layout and shape is checked here, once.
#include "binding.h"

enum { READ = 0, WRITTEN = 1, OPTIONAL = 2 };

typedef struct {
    const char *name;
    size_t offset;
    char type;  // as in the struct module
    // Rows, then columns. Capitals must agree across a step's arguments; 'r' is at least the number
    // of rows in a run; '1' is one, and '*' is any size.
    const char *shape;
    int use;
} Argument;

#define ARGUMENT(field, type, shape, use) {#field, offsetof(Step, field), type, shape, use}
#define QUANTISING(use)                                                                 \
    ARGUMENT(smoothing, 'f', "1W", use), ARGUMENT(quantised, 'B', "r*", WRITTEN | use), \
        ARGUMENT(row_scales, 'f', "r1", WRITTEN | use),                                 \
        ARGUMENT(rotated, 'f', "*W", WRITTEN | OPTIONAL)

static const struct {
    const char *name;
    Argument arguments[MAX_BUFFERS];
} SIGNATURES[KERNEL_COUNT] = {
    [GATHER] = {"gather",
                {ARGUMENT(inputs, 'f', "*W", READ), ARGUMENT(indices, 'l', "r1", READ),
                 ARGUMENT(residual, 'f', "rW", OPTIONAL), ARGUMENT(outputs, 'f', "rW", WRITTEN)}},
    [NORMALISE] = {"normalise",
                   {ARGUMENT(inputs, 'f', "rW", READ), ARGUMENT(gain, 'f', "1G", READ),
                    ARGUMENT(bias, 'f', "1W", OPTIONAL), ARGUMENT(outputs, 'f', "rW", WRITTEN),
                    QUANTISING(OPTIONAL)}},
    [QUANTISE] = {"quantise", {ARGUMENT(inputs, 'f', "rW", READ), QUANTISING(READ)}},
    [PRODUCT] = {"product",
                 {ARGUMENT(quantised, 'B', "r*", READ), ARGUMENT(row_scales, 'f', "r1", READ),
                  ARGUMENT(weights, 'b', "**", READ), ARGUMENT(column_scales, 'f', "1P", READ),
                  ARGUMENT(column_offsets, 'i', "1P", READ), ARGUMENT(bias, 'f', "1P", READ),
                  ARGUMENT(activation, 'f', "**", OPTIONAL), ARGUMENT(gate, 'f', "rW", OPTIONAL),
                  ARGUMENT(residual, 'f', "rW", OPTIONAL), ARGUMENT(outputs, 'f', "rW", WRITTEN)}},
    [ROTATE] = {"rotate",
                {ARGUMENT(inputs, 'f', "rW", READ), ARGUMENT(indices, 'l', "r1", READ),
                 ARGUMENT(angles, 'f', "**", READ), ARGUMENT(outputs, 'f', "rW", WRITTEN)}},
    [ATTEND] = {"attend",
                {ARGUMENT(inputs, 'f', "rW", READ), ARGUMENT(keys, 'f', "KV", READ),
                 ARGUMENT(values, 'f', "KV", READ), ARGUMENT(lengths, 'l', "*1", READ),
                 ARGUMENT(indices, 'l', "r1", OPTIONAL), ARGUMENT(buckets, 'l', "1D", OPTIONAL),
                 ARGUMENT(distance_bias, 'f', "*D", OPTIONAL),
                 ARGUMENT(distance_keys, 'f', "BW", OPTIONAL),
                 ARGUMENT(distance_queries, 'f', "BW", OPTIONAL),
                 ARGUMENT(scratch, 'f', "**", WRITTEN), ARGUMENT(outputs, 'f', "rW", WRITTEN)}},
    [ATTEND_TO_CACHE] = {"attend_to_cache",
                         {ARGUMENT(inputs, 'f', "rW", READ), ARGUMENT(keys, 'f', "rW", OPTIONAL),
                          ARGUMENT(values, 'f', "rW", OPTIONAL),
                          ARGUMENT(cache, 'f', "**", WRITTEN), ARGUMENT(slots, 'l', "r*", READ),
                          ARGUMENT(lengths, 'l', "r1", READ), ARGUMENT(scratch, 'f', "**", WRITTEN),
                          ARGUMENT(outputs, 'f', "rW", WRITTEN)}},
    [POOL] = {"pool",
              {ARGUMENT(inputs, 'f', "KW", READ), ARGUMENT(weights, 'l', "K1", OPTIONAL),
               ARGUMENT(lengths, 'l', "r1", READ), ARGUMENT(outputs, 'f', "rW", WRITTEN)}},
    [EXIT_TOKENS] = {"exit_tokens",
                     {ARGUMENT(inputs, 'f', "rW", READ), ARGUMENT(weights, 'f', "EW", READ),
                      ARGUMENT(bias, 'f', "1E", READ), ARGUMENT(may_stop, 'l', "K1", READ),
                      ARGUMENT(logits, 'f', "K*", WRITTEN), ARGUMENT(origins, 'l', "r1", WRITTEN),
                      ARGUMENT(indices, 'l', "r1", WRITTEN), ARGUMENT(lengths, 'l', "*1", WRITTEN),
                      ARGUMENT(rows_left, 'l', "*1", WRITTEN),
                      ARGUMENT(outputs, 'f', "rW", WRITTEN)}},
    [CONVOLVE] = {"convolve",
                  {ARGUMENT(inputs, 'h', "*W", READ), ARGUMENT(indices, 'l', "*1", READ),
                   ARGUMENT(lengths, 'l', "r1", READ), ARGUMENT(weights, 'i', "*W", READ),
                   ARGUMENT(column_scales, 'f', "LW", READ), ARGUMENT(bias, 'f', "LW", READ),
                   ARGUMENT(scratch, 'f', "*P", WRITTEN), ARGUMENT(outputs, 'f', "rP", WRITTEN)}},
};

static bool refuse(const StepObject *self, PyObject *kind, const char *what, const char *fault) {
    PyErr_Format(kind, "%s: %s %s", self->name, what, fault);
    return false;
}

// `sizes` holds what each capital has stood for so far.
static bool take_buffer(StepObject *self, const Argument *wanted, PyObject *given, Size sizes[]) {
    Py_buffer *view = &self->buffers[self->buffer_count];
    if (PyObject_GetBuffer(given, view, wanted->use & WRITTEN ? PyBUF_RECORDS : PyBUF_RECORDS_RO))
        return false;
    self->buffer_count++;
    if (view->format[0] != wanted->type || view->format[1])
        return refuse(self, PyExc_TypeError, wanted->name, "has the wrong type of element");
    if (view->ndim != 2 || view->shape[0] < 1 || view->shape[1] < 1)
        return refuse(self, PyExc_ValueError, wanted->name, "must have two axes, and not be empty");
    const Size item = view->itemsize, stride = view->strides[0];
    if ((view->shape[1] > 1 && view->strides[1] != item) || stride % item ||
        (view->shape[0] > 1 && stride < view->shape[1] * item) || (uintptr_t)view->buf % item)
        return refuse(self, PyExc_ValueError, wanted->name, "must have aligned, contiguous rows");

    for (int axis = 0; axis < 2; axis++) {
        const char symbol = wanted->shape[axis];
        const Size size = view->shape[axis];
        if (symbol == 'r') self->most_rows = smaller(self->most_rows, size);
        if (symbol == 'r' || symbol == '*') continue;
        if (symbol != '1' && !sizes[symbol - 'A']) sizes[symbol - 'A'] = size;
        if (size != (symbol == '1' ? 1 : sizes[symbol - 'A']))
            return refuse(self, PyExc_ValueError, wanted->name, "has the wrong shape");
    }
    *(Matrix *)((char *)&self->step + wanted->offset) =
        (Matrix){view->buf, view->shape[0], view->shape[1], stride};
    return true;
}

// Checks what the shapes' letters cannot express. Returns the bad argument's name, or NULL.
static const char *misfit(const Step *s, int kernel, int panel) {
    if (s->smoothing.data) {
        if (!s->row_scales.data || s->quantised.columns < s->inputs.columns) return "quantised";
        if (s->zero_point < 1 || s->zero_point > 254) return "zero_point";
        if (s->rotated.columns % HADAMARD) return "rotated";
    }
    if (kernel == NORMALISE)
        if (s->inputs.columns % s->gain.columns || s->bias.columns > s->gain.columns) return "gain";
    if (kernel == ROTATE)
        if (s->angles.columns % 2 || s->inputs.columns % s->angles.columns) return "angles";
    if (kernel == ATTEND) {
        if (s->window < 0) return "window";
        if (s->distance_bias.data && s->distance_bias.rows != s->heads) return "distance_bias";
        if (!s->buckets.data != !(s->distance_keys.data || s->distance_queries.data))
            return "buckets";
    }
    if (kernel == EXIT_TOKENS && s->logits.columns + 1 != s->weights.rows) return "logits";
    if (kernel == CONVOLVE) {  // it works on four of the widest vectors at a time
        if (s->inputs.columns % 64 || s->outputs.columns != 2 * s->inputs.columns) return "outputs";
        if (2 * s->weights.rows != 3 * s->bias.rows * s->inputs.columns) return "weights";
    }
    if (kernel == PRODUCT) {
        if (s->quantised.columns % DEPTH || s->weights.columns != s->quantised.columns * panel)
            return "weights";
        if (s->weights.rows * panel != round_up(s->outputs.columns, panel)) return "outputs";
        if (s->bias.columns != s->weights.rows * panel) return "bias";
        if (s->activation.data &&
            (s->activation.rows != 3 || s->activation.columns != ACTIVATION_PIECES))
            return "activation";
        if (s->pieces_per_unit < 1) return "pieces_per_unit";
    }
    if (kernel == ATTEND || kernel == ATTEND_TO_CACHE) {
        if (s->heads < 1 || s->inputs.columns % s->heads) return "heads";
        if (!s->keys.data != !s->values.data) return "values";
    }
    if (kernel == ATTEND)  // the keys have whole heads, each for the same number of queries' heads
        if (s->keys.columns % (s->inputs.columns / s->heads) || s->inputs.columns % s->keys.columns)
            return "keys";
    if (kernel == ATTEND_TO_CACHE)
        if (s->cache.columns != s->inputs.columns / s->heads ||
            s->cache.rows % (2 * (Size)s->heads))
            return "cache";
    return NULL;
}

static bool fill(StepObject *self, PyObject *arguments, PyObject *options) {
    static char *names[] = {"",           "",        "",       "per_text",        "heads", "window",
                            "zero_point", "epsilon", "causal", "pieces_per_unit", NULL};
    const char *target_name, *kernel_name;
    PyObject *buffers;
    Step *step = &self->step;
    step->pieces_per_unit = 6;
    if (!PyArg_ParseTupleAndKeywords(arguments, options, "ssO!|$piiidpi", names, &target_name,
                                     &kernel_name, &PyDict_Type, &buffers, &step->per_text,
                                     &step->heads, &step->window, &step->zero_point,
                                     &step->epsilon, &step->causal, &step->pieces_per_unit))
        return false;
    const Target *target = find_target(target_name);
    if (!target) return false;
    int kernel = 0;
    while (kernel < KERNEL_COUNT && strcmp(SIGNATURES[kernel].name, kernel_name)) kernel++;
    self->name = kernel < KERNEL_COUNT ? SIGNATURES[kernel].name : "Step";
    if (kernel == KERNEL_COUNT) return refuse(self, PyExc_ValueError, kernel_name, "is no kernel");
    self->kernel = target->kernels[kernel];
    self->most_rows = PY_SSIZE_T_MAX;

    Size sizes['Z' - 'A' + 1] = {0};
    for (const Argument *each = SIGNATURES[kernel].arguments; each->name; each++) {
        PyObject *given = PyDict_GetItemString(buffers, each->name);
        if (!given && !(each->use & OPTIONAL))
            return refuse(self, PyExc_TypeError, each->name, "is missing");
        if (given && !take_buffer(self, each, given, sizes)) return false;
    }
    if (self->buffer_count != PyDict_Size(buffers))
        return refuse(self, PyExc_TypeError, "a buffer", "has an unknown name");
    const char *name = misfit(step, kernel, target->panel);
    return !name || refuse(self, PyExc_ValueError, name, "does not fit the other arguments");
}

static PyObject *step_new(PyTypeObject *type, PyObject *arguments, PyObject *options) {
    PyObject *self = type->tp_alloc(type, 0);
    if (self && !fill((StepObject *)self, arguments, options)) Py_CLEAR(self);
    return self;
}

static void step_dealloc(PyObject *object) {
    StepObject *self = (StepObject *)object;
    while (self->buffer_count) PyBuffer_Release(&self->buffers[--self->buffer_count]);
    Py_TYPE(object)->tp_free(object);
}

PyTypeObject StepType = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "maskwell.runtime.native._kernels.Step",
    .tp_basicsize = sizeof(StepObject),
    .tp_new = step_new,
    .tp_dealloc = step_dealloc,
};
