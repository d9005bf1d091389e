// The way into a program's Vulkan and OpenGL calls. gpugauge/layers/hooks.py is the other half.
//
// When a loader first calls one of the entry points at the end, this starts a Python of its own in the
// program, and that Python fills in the hooks. The program's own interpreter cannot serve: its lock deadlocks
// with drivers' threads, and it has gone by the time that C++ destructors call them.
#define _GNU_SOURCE
#include <stdlib.h>
#if defined(__GLIBC__) && defined(__LP64__) // only glibc has dlmopen
#include <dlfcn.h>
#include <locale.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "probe.h"

// A hooked function takes at most ten integers or pointers. Passing on more than it takes does no harm.
typedef uint64_t word;
#define PARAMETERS word a, word b, word c, word d, word e, word f, word g, word h, word i, word j
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j
typedef word (*function)(PARAMETERS);

// hooks.py says what these mean.
enum { ALWAYS, WHILE_LABELS, UNLESS_MUTED, NEVER };
typedef struct {
    function next;
    void *before, *after;
    uint32_t count, narrow, when, rewrites, counted;
} Hook;
EXPORT Hook gpugauge_hooks[1024];
EXPORT struct { word labels_on, label_ns, calls; } gpugauge_shared;

static __thread struct { word calls; int muted, depth, known, forking, fork_state; } thread;
EXPORT void gpugauge_mute(int muted) { thread.muted = muted; }

// Calls a function of the private Python, or of the second libc that comes with it.
static void *python, *none;
#define PY(result, name, ...) ({ \
    static void *found; \
    found = found ?: dlsym(python, #name); \
    ((result (*)(__VA_ARGS__))found); })
#define KEYS 6
static pthread_key_t exit_key, python_keys[KEYS];

static void prepare_thread(void) {
    for (int n = 0; n < KEYS; n++) { // the program's libc frees these keys' storage, so it must allocate it
        pthread_setspecific(python_keys[n], &thread);
        pthread_setspecific(python_keys[n], NULL);
    }
    PY(locale_t, uselocale, locale_t)(LC_GLOBAL_LOCALE); // or the second libc has no character tables here
    thread.known = 1;
}

// Takes Python's lock, which also guards `gpugauge_shared.calls`. To sleep on it would take far longer than
// most hooks do, so a thread first spins while another is in Python. `occupied` is only a hint.
static int occupied;
static int enter(void) {
    if (!thread.known) { // making a thread state costs 7 microseconds, so one is kept until `end_thread`
        prepare_thread();
        PY(int, PyGILState_Ensure, void)();
        PY(void *, PyEval_SaveThread, void)();
        pthread_setspecific(exit_key, &thread);
    }
    for (int64_t until_ns = 0; __atomic_exchange_n(&occupied, 1, __ATOMIC_RELAXED) && !thread.depth;)
        if (now_ns() > (until_ns = until_ns ?: now_ns() + 50000)) break;
    thread.depth++;
    int state = PY(int, PyGILState_Ensure, void)();
    gpugauge_shared.calls += thread.calls;
    thread.calls = 0;
    return state;
}

static void leave(int state) {
    PY(void, PyGILState_Release, int)(state);
    __atomic_store_n(&occupied, 0, __ATOMIC_RELAXED);
    thread.depth--;
}

static void end_thread(__attribute__((unused)) void *value) {
    if (!PY(void *, PyGILState_GetThisThreadState, void)()) return;
    int state = enter();
    PY(void, PyGILState_Release, int)(0); // gives up the kept state, and stays locked
    leave(state);
}

// Calls `target` with the `first` objects in `values` and then the hook's arguments, and drops them all.
// An exception goes to `sys.excepthook`, and gives NULL.
static void *call(void *target, const Hook *hook, void **values, uint32_t first, const word *x) {
    for (uint32_t n = 0; n < hook->count; n++) {
        word value = hook->narrow >> n & 1 ? (uint32_t)x[n] : x[n];
        values[first + n] = PY(void *, PyLong_FromSize_t, word)(value);
    }
    word count = first + hook->count;
    void *result = PY(void *, PyObject_Vectorcall, void *, void **, word, word)(target, values, count, 0);
    if (!result) PY(void, PyErr_PrintEx, int)(0);
    while (count--) PY(void, Py_DecRef, void *)(values[count]);
    return result;
}

// The driver is called from here, once and without Python's lock, whatever the two Python functions do.
__attribute__((noinline)) static word run_hook(PARAMETERS, const Hook *hook) {
    word x[] = {ARGUMENTS}, result = 0;
    word began_ns = hook->when == WHILE_LABELS || !hook->before ? now_ns() : 0;
    void *values[12], *state = NULL;
    if (hook->before) {
        int held = enter();
        state = call(hook->before, hook, values, 0, x);
        if (hook->rewrites && state && state != none) {
            void *arguments = PY(void *, PyTuple_GetItem, void *, long)(state, 0);
            memcpy(x, PY(char *, PyBytes_AsString, void *)(arguments), hook->count * sizeof(word));
        }
        if (!hook->after) PY(void, Py_DecRef, void *)(state);
        leave(held);
    }
    if (hook->next) result = hook->next(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8], x[9]);
    if (hook->after && (state || !hook->before)) {
        int held = enter();
        values[0] = PY(void *, PyLong_FromSize_t, word)(result);
        values[1] = state ?: PY(void *, PyLong_FromSize_t, word)(began_ns);
        void *answer = call(hook->after, hook, values, 2, x);
        if (answer && answer != none) result = PY(word, PyLong_AsUnsignedLongLongMask, void *)(answer);
        PY(void, Py_DecRef, void *)(answer);
        leave(held);
    }
    if (hook->when == WHILE_LABELS)
        __atomic_fetch_add(&gpugauge_shared.label_ns, now_ns() - began_ns, __ATOMIC_RELAXED);
    return result;
}

__attribute__((noinline)) static word dispatch(PARAMETERS, const Hook *hook) {
    thread.calls += hook->counted;
    int runs = hook->when == ALWAYS || (hook->when == WHILE_LABELS && gpugauge_shared.labels_on) ||
               (hook->when == UNLESS_MUTED && !thread.muted);
    return runs ? run_hook(ARGUMENTS, hook) : hook->next(ARGUMENTS);
}

// A driver's function has no argument of ours, so each hook needs a function to itself, numbered in octal.
#define ENTRY(n) static word entry##n(PARAMETERS) { return dispatch(ARGUMENTS, &gpugauge_hooks[0##n]); }
#define NAME(n) entry##n,
#define X8(F, n) F(n##0) F(n##1) F(n##2) F(n##3) F(n##4) F(n##5) F(n##6) F(n##7)
#define X32(F, n, a, b, c, d) X8(F, n##a) X8(F, n##b) X8(F, n##c) X8(F, n##d)
#define X64(F, n) X32(F, n, 0, 1, 2, 3) X32(F, n, 4, 5, 6, 7)
#define X256(F, n, a, b, c, d) X64(F, n##a) X64(F, n##b) X64(F, n##c) X64(F, n##d)
#define X1024(F) X256(F, 0, 0, 1, 2, 3) X256(F, 0, 4, 5, 6, 7) X256(F, 1, 0, 1, 2, 3) X256(F, 1, 4, 5, 6, 7)
X1024(ENTRY)
EXPORT const function gpugauge_entries[] = {X1024(NAME)};

// Hook 0 takes the name of an event and four words.
static word tell(const char *event, word a, word b, word c, word d) {
    return gpugauge_hooks[0].after ? run_hook((word)event, a, b, c, d, 0, 0, 0, 0, 0, gpugauge_hooks) : 0;
}

// Python's lock is held across a fork, as by os.fork. Inside a hook, as from a signal handler, it cannot be.
static void before_fork(void) {
    if (!(thread.forking = !thread.depth)) return;
    thread.fork_state = enter();
    PY(void, PyOS_BeforeFork, void)();
}

static void after_fork(void (*resume)(void)) {
    if (!thread.forking) return;
    resume();
    leave(thread.fork_state);
}

static void in_parent(void) { after_fork(PY(void, PyOS_AfterFork_Parent, void)); }
static void in_child(void) { after_fork(PY(void, PyOS_AfterFork_Child, void)); }
static void at_exit(void) { if (!thread.depth) tell("exit", 0, 0, 0, 0); }

// Gives NULL, or why it failed.
static const char *start_python(const char *library, const char *program, const char *code) {
    if (!(python = dlmopen(LM_ID_NEWLM, library, RTLD_NOW))) return dlerror();
    if (!(none = dlsym(python, "_Py_NoneStruct"))) return "its library is not Python's";
    // The second libc numbers thread keys by itself, but keeps their values where the first does. So a few
    // are taken from the first, and only those are left free in the second. Ours is destroyed before them.
    for (pthread_key_t key; !PY(int, pthread_key_create, void *, void *)(&key, NULL);) {}
    int failed = pthread_key_create(&exit_key, end_thread);
    for (pthread_key_t *key = python_keys; key < python_keys + KEYS && !failed; key++)
        failed = pthread_key_create(key, NULL) || PY(int, pthread_key_delete, pthread_key_t)(*key);
    if (failed) return "the program has used up its thread keys";
    prepare_thread();
    typedef struct { int failed; const char *function, *message; int code; } PyStatus;
    static word config[512]; // a PyConfig. An isolated one sets no signal handlers, and ignores PYTHONPATH.
    PY(void, PyConfig_InitIsolatedConfig, void *)(config);
    PY(PyStatus, PyConfig_SetBytesArgv, void *, long, const char **)(config, 1, &program);
    PyStatus status = PY(PyStatus, Py_InitializeFromConfig, void *)(config);
    if (status.failed) return status.message;
    PY(int, PyRun_SimpleString, const char *)(code);
    PY(int, clearenv, void)(); // its pointer to the environment goes stale when the program sets a variable
    PY(void *, PyEval_SaveThread, void)();
    pthread_atfork(before_fork, in_parent, in_child);
    atexit(at_exit);
    return NULL;
}

static void start(void) {
    const char *folder = getenv("GPUGAUGE_LAYER_FOLDER"), *library = getenv("GPUGAUGE_LAYER_LIBPYTHON");
    const char *program = getenv("GPUGAUGE_LAYER_PYTHON"), *code = getenv("GPUGAUGE_LAYER_CODE");
    if (!folder || !library || !program || !code || access(folder, W_OK)) return; // or the run has ended
    const char *failure = start_python(library, program, code);
    char path[4096];
    snprintf(path, sizeof path, "%s/%d.failed", folder, getpid());
    FILE *file = failure ? fopen(path, "we") : NULL;
    if (!file) return;
    fputs(failure, file);
    fclose(file);
}

EXPORT word gpugauge_attach(const char *api, word a, word b, word c, word d) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    return tell(api, a, b, c, d);
}

// The Vulkan loader goes on without a layer that refuses.
EXPORT int vkNegotiateLoaderLayerInterfaceVersion(word interface) {
    return gpugauge_attach("vulkan", interface, 0, 0, 0) ? 0 : -3;
}

static void *find(const char *library, const char *symbol) {
    void *handle = library ? dlopen(library, RTLD_LAZY) : NULL;
    return handle ? dlsym(handle, symbol) : NULL;
}

// If this refuses, libglvnd asks the X server for the vendor, and would pass over one that the user named.
EXPORT int __glx_Main(word version, word exports, word vendor, word imports) {
    if (gpugauge_attach("glx", version, exports, vendor, imports)) return 1;
    char library[256];
    snprintf(library, sizeof library, "libGLX_%s.so.0", getenv("__GLX_VENDOR_LIBRARY_NAME") ?: "");
    __typeof__(&__glx_Main) real = find(library, "__glx_Main");
    return real && real(version, exports, vendor, imports);
}

// This runs in a copy of the library, one for each vendor, whose file name is the variable that names the
// vendor's own library. The vendor starts without Python, since the program would otherwise have no driver.
EXPORT int __egl_Main(word version, word exports, word vendor, word imports) {
    Dl_info copy;
    dladdr(&python, &copy);
    __typeof__(&__egl_Main) real = find(getenv(basename(copy.dli_fname)), "__egl_Main");
    if (!real || !real(version, exports, vendor, imports)) return 0;
    __typeof__(&gpugauge_attach) attach = find(getenv("GPUGAUGE_LAYER_PROBE"), "gpugauge_attach");
    if (attach) attach("egl", version, exports, vendor, imports);
    return 1;
}
#endif
