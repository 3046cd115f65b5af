// The module, and which targets this processor can run. Any x86-64 can import it.
#include "binding.h"

#include <cpuid.h>

static const Target *usable[5];  // the fastest first, and then NULL

static void detect_targets(void) {
    const Target **next = usable;
    // These also ask whether the operating system saves the registers.
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool has_avx512 = __builtin_cpu_supports("avx512bw") &&
                            __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    const bool has_avx512_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
    unsigned eax, ebx, ecx, edx;
    bool has_avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 4;
#ifdef VNNI_ENCODING
    has_avx_vnni = has_avx512_vnni;
#endif
    if (has_avx512_vnni) *next++ = &AVX512_VNNI;
    if (has_avx2 && has_avx_vnni) *next++ = &AVX_VNNI;
    if (has_avx512) *next++ = &AVX512;
    if (has_avx2) *next++ = &AVX2;
}

const Target *find_target(const char *name) {
    for (const Target **each = usable; *each; each++)
        if (!strcmp((*each)->name, name)) return *each;
    PyErr_Format(PyExc_ValueError, "this processor cannot run the target %s", name);
    return NULL;
}

static bool add_panels(PyObject *module) {
    PyObject *panels = PyDict_New();
    bool is_fine = panels;
    for (const Target **each = usable; is_fine && *each; each++) {
        PyObject *panel = PyLong_FromLong((*each)->panel);
        is_fine = panel && !PyDict_SetItemString(panels, (*each)->name, panel);
        Py_XDECREF(panel);
    }
    is_fine = is_fine && !PyModule_AddObjectRef(module, "PANELS", panels);
    Py_XDECREF(panels);
    return is_fine;
}

PyMODINIT_FUNC PyInit__kernels(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1};
    detect_targets();
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &StepType) || PyModule_AddType(module, &RunType) ||
                   !add_panels(module)))
        Py_CLEAR(module);
    return module;
}
