// Runs Python around a program's Vulkan and OpenGL calls. gpugauge/layers/hooks.py is the other half.
// That Python is a private one. The program's own would deadlock with drivers' threads, and ends too early.
#include "probe.h"
#if defined(__GLIBC__) && defined(__LP64__) // only glibc has dlmopen
#include <locale.h>

// A hooked function takes at most 16 integers or pointers. Passing on more than it takes does no harm.
typedef uint64_t word;
#define PARAMETERS word a, word b, word c, word d, word e, word f, word g, word h, \
                   word i, word j, word k, word l, word m, word n, word o, word p
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p
typedef word (*Function)(PARAMETERS);

enum { EVENT_HOOK, THREAD_END_HOOK }; // the first two, which layers/start.py fills in
EXPORT Hooks gpugauge_hooks;
EXPORT void *gpugauge_on_scope; // a hook that the program's own Python calls at each edge of a gg.scope

static __thread struct { word calls, lock_states; int muted, depth, known; } thread;
EXPORT void gpugauge_mute(int muted) { thread.muted = muted; }

// Gives a function of the private Python, or of the second libc that comes with it.
static void *python;
#define PY(result, name, ...) \
    ({ static void *found; (result (*)(__VA_ARGS__))(found ?: (found = dlsym(python, #name))); })

static pthread_key_t exit_key, python_keys[6];
static void prepare_thread(void) {
    EACH(key, python_keys) { // the program's libc frees these keys' storage, so it must allocate it
        pthread_setspecific(*key, &thread);
        pthread_setspecific(*key, NULL);
    }
    PY(locale_t, uselocale, locale_t)(LC_GLOBAL_LOCALE); // or the second libc has no character tables here
    thread.known = 1;
}

// Takes Python's lock. To sleep on it would take longer than most hooks do, so a thread first spins for 0.2 ms.
static struct { _Alignas(64) int occupied; } hint; // that a thread is in Python; it has a cache line to itself
static void enter(void) {
    if (!thread.known) { // making a thread state costs 7 µs, so one is kept until THREAD_END_HOOK
        prepare_thread();
        PY(int, PyGILState_Ensure, void)();
        PY(void *, PyEval_SaveThread, void)();
        pthread_setspecific(exit_key, &thread);
    }
    for (int64_t until_ns = 0; !thread.depth && (LOAD(hint.occupied) || SWAP(hint.occupied, 1));) {
        if (!until_ns) until_ns = now_ns() + 200000;
        if (now_ns() > until_ns) break;
    }
    thread.depth++;
    thread.lock_states = thread.lock_states << 1 | PY(int, PyGILState_Ensure, void)(); // a stack of bits
    gpugauge_hooks.calls += thread.calls;
    thread.calls = 0;
}

static void leave(void) {
    if (PY(void *, PyErr_Occurred, void)()) PY(void, PyErr_PrintEx, int)(0); // to `sys.excepthook`
    PY(void, PyGILState_Release, int)(thread.lock_states & 1);
    STORE(hint.occupied, 0);
    thread.lock_states >>= 1;
    thread.depth--;
}

// The driver is called from here, once and without Python's lock, whatever the two Python functions do.
#define CALL PY(void *, PyObject_CallFunction, void *, const char *, ...)
#define AS_WORD PY(word, PyLong_AsUnsignedLongLongMask, void *)
__attribute__((noinline)) static word run_hook(PARAMETERS, const HookSlot *hook) {
    void *state = hook->before ? NULL : (void *)now_ns();
    if (hook->before) {
        enter();
        state = CALL(hook->before, hook->before_format, a, b, c, d, e);
        if (state && hook->rewrites) c = AS_WORD(PY(void *, PyTuple_GetItem, void *, long)(state, 0));
        if (!hook->after) PY(void, Py_DecRef, void *)(state);
        leave();
    }
    word result = hook->next ? ((Function)hook->next)(ARGUMENTS) : 0;
    if (hook->after && state) {
        enter();
        void *answer = CALL(hook->after, hook->after_format, result, state, a, b, c, d, e);
        if (answer && hook->answers) result = AS_WORD(answer);
        PY(void, Py_DecRef, void *)(answer);
        leave();
    }
    return result;
}

// Python calls a driver's function through this, which is far quicker than ctypes.
EXPORT void *gpugauge_call(void *function, void **given, long count) {
    word x[4] = {0};
    while (count--) x[count] = AS_WORD(given[count]);
    ((void (*)(word, word, word, word))AS_WORD(function))(x[0], x[1], x[2], x[3]);
    return PY(void *, PyLong_FromLong, long)(0);
}

// The hook's number comes as a double, which has a register of its own and leaves the arguments in place.
__attribute__((noinline)) static word dispatch(PARAMETERS, double number) {
    const HookSlot *hook = &gpugauge_hooks.slots[(int)number];
    thread.calls += hook->counted;
    int runs = hook->when == WHEN_ALWAYS || (hook->when == WHEN_UNLESS_MUTED && !thread.muted) ||
               (hook->when == WHEN_WHILE_LABELS && gpugauge_hooks.labels_on) ||
               (hook->when == WHEN_IF_WATCHED && gpugauge_hooks.watched[a % COUNT(gpugauge_hooks.watched)]);
    return runs ? run_hook(ARGUMENTS, hook) : ((Function)hook->next)(ARGUMENTS);
}

// A driver's function has no argument of ours, so each hook needs a function to itself.
#define ENTRY(name) static word name(PARAMETERS) { return dispatch(ARGUMENTS, __COUNTER__); }
#define LISTED(name) name,
#define X6(F, n) F(n##0) F(n##1) F(n##2) F(n##3) F(n##4) F(n##5)
#define X36(F, n) X6(F, n##0) X6(F, n##1) X6(F, n##2) X6(F, n##3) X6(F, n##4) X6(F, n##5)
#define X216(F, n) X36(F, n##0) X36(F, n##1) X36(F, n##2) X36(F, n##3) X36(F, n##4) X36(F, n##5)
#define X1296(F, n) X216(F, n##0) X216(F, n##1) X216(F, n##2) X216(F, n##3) X216(F, n##4) X216(F, n##5)
X1296(ENTRY, entry)
EXPORT const Function gpugauge_entries[] = {X1296(LISTED, entry)};

// Tells Python of an event, with four words. Until Python has started, it gives 0.
static word tell(const char *event, word a, word b, word c, word d) {
    return gpugauge_entries[EVENT_HOOK]((word)event, a, b, c, d, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
}

static void at_exit(void) {
    if (!thread.depth) tell("exit", 0, 0, 0, 0); // and not from a signal handler that has interrupted Python
}

// Gives NULL, or why it failed.
#define SETTING(name) (secure_getenv("GPUGAUGE_LAYER_" name) ?: "/dev/null")
static const char *start_python(void) {
    python = dlmopen(LM_ID_NEWLM, SETTING("LIBPYTHON"), RTLD_NOW);
    if (!python) return dlerror();
    // The second libc numbers thread keys by itself, but keeps their values where the first does. So a few
    // are taken from the first, and only those are left free in the second. Ours is destroyed before them.
    for (pthread_key_t key; !PY(int, pthread_key_create, void *, void *)(&key, NULL);) {}
    int failed = pthread_key_create(&exit_key, (void *)gpugauge_entries[THREAD_END_HOOK]);
    EACH(key, python_keys)
        failed = failed || pthread_key_create(key, NULL) || PY(int, pthread_key_delete, pthread_key_t)(*key);
    if (failed) return "the program has used up its thread keys";
    prepare_thread();
    typedef struct { int failed; const char *function, *message; int code; } PyStatus;
    static word config[512]; // a PyConfig. An isolated one sets no signal handlers, and ignores PYTHONPATH.
    PY(void, PyConfig_InitIsolatedConfig, void *)(config);
    PY(PyStatus, PyConfig_SetBytesArgv, void *, long, char **)(config, 1, (char *[]){SETTING("PYTHON")});
    PyStatus status = PY(PyStatus, Py_InitializeFromConfig, void *)(config);
    if (status.failed) return status.message;
    PY(int, PyRun_SimpleString, const char *)(SETTING("CODE"));
    PY(void *, PyEval_SaveThread, void)();
    if (gpugauge_hooks.slots[EVENT_HOOK].after) {
        pthread_atfork(enter, leave, leave);
        atexit(at_exit);
    }
    return NULL;
}

static void start(void) {
    const char *failure = start_python();
    FILE *file = failure ? fopen(SETTING("FAILURES"), "ae") : NULL;
    if (!file) return;
    fprintf(file, "%d %s\n", getpid(), failure);
    fclose(file);
}

static word attach(const char *api, word a, word b, word c, word d) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    return tell(api, a, b, c, d);
}

// The Vulkan loader and libglvnd call these, and go on without gpugauge if one refuses.
EXPORT int vkNegotiateLoaderLayerInterfaceVersion(word a) { return attach("vulkan", a, 0, 0, 0) ? 0 : -3; }
EXPORT int __egl_Main(word a, word b, word c, word d) { return attach("egl", a, b, c, d); }
EXPORT int __glx_Main(word a, word b, word c, word d) {
    if (attach("glx", a, b, c, d)) return 1;
    char named[256]; // a vendor that the user named, which libglvnd would pass over after a refusal
    snprintf(named, sizeof named, "libGLX_%s.so.0", getenv("__GLX_VENDOR_LIBRARY_NAME") ?: "");
    void *vendor = dlopen(named, RTLD_LAZY);
    __typeof__(&__glx_Main) its_main = vendor ? dlsym(vendor, "__glx_Main") : NULL;
    return its_main && its_main(a, b, c, d);
}
#endif
