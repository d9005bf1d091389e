// Stacks of Python's frames, read without the GIL, and of native code. A stack's key is a hash of its frames.
#include "probe.h"

enum { MOST_FRAMES = 512, CAREFUL_WALKS = 32, NO_STACKS = INT32_MIN };
// Offsets and numbers that every version of CPython has in common.
enum { TYPE = 8, LENGTH = 16, TYPE_NAME = 24, TEXT_STATE = 32, IS_ASCII = 64, BYTES = 32, FIRST_SHIM = 3 };

typedef struct {
    uint64_t code, instruction, self;
} Frame;

// Copies whole pages with a system call, so that a wrong address is an error and not a crash. Where a
// function is given no reader, it reads directly.
typedef struct {
    int failed;
    uintptr_t held[8];
    char pages[8][PAGE];
} Reader;

// A thread that the sampler follows. It fills its slot itself, and writes `thread` last.
typedef struct {
    uint32_t thread, state;
    uintptr_t thread_state, id;
    uint64_t last;  // the stack and state of its last sample
} Sampled;

static const PythonLayout *python;
static void *(*this_thread_state)(void);  // NULL in a program without Python
static int (*is_initialised)(void);
static uintptr_t code_type, text_type, bytes_type;
static uintptr_t module_code;  // that of `python->module_call`, once a stack has held it
static int has_looked, careful_walks, is_sampling;
static Sampled sampled[16];
static __thread Sampled *own_slot;

static uintptr_t word_carefully(Reader *reader, uintptr_t address, size_t size) {
    uintptr_t value = 0, page = address - address % PAGE, place = page / PAGE % COUNT(reader->held);
    if (reader->held[place] != page)
        reader->held[place] = copy_safely(reader->pages[place], page, PAGE) ? page : 0;
    if (!page || !reader->held[place] || address % size) reader->failed = 1;
    else memcpy(&value, reader->pages[place] + address % PAGE, size);
    return value;
}

static inline uintptr_t word(Reader *reader, uintptr_t address, size_t size) {
    uintptr_t value = 0;
    if (reader) return word_carefully(reader, address, size);
    memcpy(&value, (void *)address, size);
    return value;
}

// Python 3.14 keeps flags in the low bits of a frame's references.
static inline uintptr_t reference(Reader *reader, uintptr_t address) {
    return word(reader, address, 8) & ~(uintptr_t)7;
}

static Reader *new_reader(void) {
    Reader *reader = malloc(sizeof *reader);
    return reader ? memset(reader, 0, offsetof(Reader, pages)) : NULL;
}

// Gives the key of the content of a str or a bytes object, and the bytes that each of its characters takes.
static void define_object(Reader *reader, uintptr_t field, uintptr_t type, uint64_t key_and_width[2]) {
    uintptr_t object = word(reader, field, 8), state = word(reader, object + TEXT_STATE, 1);
    size_t width = type == bytes_type ? 1 : state >> 2 & 7, size = word(reader, object + LENGTH, 8) * width;
    size_t start = type == bytes_type ? BYTES : state & IS_ASCII ? python->ascii_text : python->other_text;
    char *content = word(reader, object + TYPE, 8) == type && size < 1 << 20 ? malloc(size + 1) : NULL;
    if (content && copy_safely(content, object + start, size)) {
        key_and_width[0] = define_bytes(content, size);
        key_and_width[1] = width;
    }
    free(content);
}

// An address is used again once its code is freed, so the key also holds what tells one code from the next.
static inline uint64_t code_key(Reader *reader, uintptr_t code) {
    uint64_t stamp = word(reader, code + python->stamp, 4) << 32 | word(reader, code + python->first_line, 4);
    if (python->stamp == python->line_table) {  // before Python 3.12, code has no number of its own
        uintptr_t table = word(reader, code + python->line_table, 8);
        stamp += word(reader, table + LENGTH, 8) + 31 * word(reader, table + BYTES, 8);
        stamp += word(reader, code + python->file, 8) << 8;
    }
    return mix(code + 31 * word(reader, code + python->name, 8), stamp);
}

// Sends a stack, with keys in place of its addresses, and any code in it that is new.
static void define_stack(uint64_t key, Frame *frames, int depth) {
    Reader *reader = new_reader();
    if (!reader) return;
    uint64_t module_call = define_bytes(python->module_call, strlen(python->module_call));
    for (Frame *frame = frames; frame < frames + depth; frame++) {
        uintptr_t code = frame->code, type = frame->self ? word(reader, frame->self + TYPE, 8) : 0;
        frame->self = type ? define_text_at(word(reader, type + TYPE_NAME, 8), 1) : 0;
        frame->code = code_key(reader, code);
        if (is_defined(frame->code)) continue;
        uint64_t parts[8] = {word(reader, code + python->first_line, 4), [7] = !python->bytecode};
        define_object(reader, code + python->file, text_type, parts + 1);
        define_object(reader, code + python->name, text_type, parts + 3);
        define_object(reader, code + python->line_table, bytes_type, parts + 5);
        if (parts[3] == module_call) STORE(module_code, code);
        gg_define(BLOB_CODE, frame->code, parts, sizeof parts);
    }
    gg_define(BLOB_STACK, key, frames, depth * sizeof *frames);
    free(reader);
}

// Gives 0 for a thread that runs no Python. It is inlined so that a walk without a reader tests for none.
static inline __attribute__((always_inline)) uint64_t walk(Reader *reader, uintptr_t thread_state) {
    Frame frames[MOST_FRAMES];
    int depth = 0;
    uintptr_t at = word(reader, thread_state + python->frame, 8), module = LOAD(module_code);
    if (at && python->frame_is_indirect) at = word(reader, at + python->frame_in_cframe, 8);
    // Another thread's frames change meanwhile, so they are all read before anything that they point to.
    for (int step = 0; at && step < MOST_FRAMES; step++, at = word(reader, at + python->previous, 8)) {
        if (python->owner && word(reader, at + python->owner, 1) >= FIRST_SHIM) continue;
        Frame *frame = &frames[depth++];
        frame->code = reference(reader, at + python->code);
        frame->self = frame->code == module ? reference(reader, at + python->locals) : 0;
        // Python 3.10 counts instructions of two bytes, and later ones point at them.
        frame->instruction = python->bytecode
            ? word(reader, at + python->instruction, 8) - frame->code - python->bytecode
            : 2 * word(reader, at + python->instruction, 4);
    }
    uint64_t key = 0;
    for (Frame *frame = frames; frame < frames + depth; frame++) {
        if (word(reader, frame->code + TYPE, 8) != code_type) {
            if (reader) reader->failed = 1;
            return 0;
        }
        key = mix(key, code_key(reader, frame->code) + frame->instruction + (frame->self << 16)) & ~HELPER;
    }
    if (reader && reader->failed) return 0;
    if (key && !is_defined(key)) define_stack(key, frames, depth);
    return key;
}

// Gives 0 if the walk failed. With an `id`, a thread state that now has another counts as having no frames.
static int walk_carefully(uintptr_t thread_state, uintptr_t id, uint64_t *key) {
    Reader *reader = new_reader();
    if (!reader) return 0;
    *key = id && word(reader, thread_state + python->thread_id, 8) != id ? 0 : walk(reader, thread_state);
    int failed = reader->failed;
    free(reader);
    return !failed;
}

static void put_sample(uint32_t thread, int64_t time_ns, uint64_t stack, uint32_t state) {
    Row row = {.kind = ROW_SAMPLE, .thread = thread, .start_ns = time_ns, .stack = stack, .first = state};
    put(RING_ROWS, WANT_STACKS, &row, sizeof row);
}

// Unless `always`, only changes are written.
static void sample_all(int always) {
    EACH(slot, sampled) {
        uint32_t thread = LOAD(slot->thread), state = LOAD(slot->state);
        if (!thread) continue;
        int64_t time_ns = now_ns();
        uint64_t stack;
        if (!walk_carefully(LOAD(slot->thread_state), LOAD(slot->id), &stack)) continue;
        if (SWAP(slot->last, stack + state) != stack + state || always)
            put_sample(thread, time_ns, stack, state);
    }
}

// Now and then it writes every thread's stack, for a reader that has just begun.
static void *keep_sampling(void *unused) {
    for (unsigned turn = 0; gg_wanted() & WANT_STACKS && LOAD(careful_walks) >= 0; turn++) {
        sample_all(turn % 64 == 0);
        sleep_us(settings.sample_us);
    }
    STORE(is_sampling, 0);
    return unused;
}

static void find_python(void) {
    void *library = NULL;
#ifdef _WIN32
    for (char minor = 10, name[16]; minor < 30 && !library; minor++) {
        sprintf(name, "python3%d.dll", minor);
        library = open_library(name, 1);
    }
#endif
    const char *(*version)(void) = find_symbol(library, "Py_GetVersion");
    is_initialised = find_symbol(library, "Py_IsInitialized");
    if (!version || !is_initialised) return;
    code_type = (uintptr_t)find_symbol(library, "PyCode_Type");
    text_type = (uintptr_t)find_symbol(library, "PyUnicode_Type");
    bytes_type = (uintptr_t)find_symbol(library, "PyBytes_Type");
    EACH(each, settings.pythons)
        if (*each->version && !strncmp(version(), each->version, strlen(each->version))) python = each;
    if (!python) STORE(careful_walks, NO_STACKS);
    this_thread_state = find_symbol(library, "PyGILState_GetThisThreadState");
}

// One thread at a time calls this. The sampler runs for as long as a reader wants stacks.
void start_stacks(void) {
    if (!LOAD(has_looked)) find_python();
    STORE(has_looked, 1);
    if (python && gg_wanted() & WANT_STACKS && LOAD(careful_walks) >= 0 && !SWAP(is_sampling, 1))
        start_thread(keep_sampling);
}

static int is_sampled(void) { return own_slot && LOAD(own_slot->thread) == thread_id(); }

// Python's garbage collector calls this with the GIL held, as it starts and stops. Collections come often in
// any running program, so this is also where Python is reminded to describe itself, which saves a thread.
EXPORT void (*gg_remind)(void);
EXPORT void gg_on_collection(uintptr_t phase) {
    static int64_t reminded_ns;
    uint32_t starts = word(NULL, phase + LENGTH, 8) == strlen("start");
    if (starts && gg_remind && gg_wanted() && now_ns() - reminded_ns > 200 * MS) {
        reminded_ns = now_ns();
        gg_remind();
    }
    if (!is_sampled() || !(gg_wanted() & WANT_STACKS)) return;
    STORE(own_slot->state, starts);
    STORE(own_slot->last, UINT64_MAX);
    put_sample(thread_id(), now_ns(), own_stack(), starts);
}

// With more threads than slots, the one that came first gives up its slot until it next calls CUDA.
static void become_sampled(uintptr_t thread_state) {
    static uint32_t slots_taken;
    own_slot = &sampled[ADD(slots_taken, 1) % COUNT(sampled)];
    uint32_t earlier = SWAP(own_slot->thread, 0);
    if (earlier) put_sample(earlier, now_ns(), 0, 0);
    STORE(own_slot->state, 0);
    STORE(own_slot->thread_state, thread_state);
    STORE(own_slot->id, word(NULL, thread_state + python->thread_id, 8));
    STORE(own_slot->thread, thread_id());
}

#ifdef __GLIBC__
#include <elf.h>
#include <errno.h>
#include <execinfo.h>

enum { NATIVE_DEPTH = 32, NATIVE_KEPT = 64 };

// A stack that was unwound, with the places on it where its return addresses lay.
typedef struct {
    uint64_t key;
    int depth;
    uintptr_t *base, *places[NATIVE_DEPTH], addresses[NATIVE_DEPTH];
} Unwound;

// It begins with the frame at `base`, whose return address is `first`.
static void unwind(Unwound *stack, uintptr_t *base, void *first, Reader *reader) {
    uint64_t frames[NATIVE_DEPTH][3];
    void *addresses[NATIVE_DEPTH];
    int count = backtrace(addresses, NATIVE_DEPTH), at = 0;
    while (at < count && addresses[at] != first) at++;
    uintptr_t *place = stack->base = base;
    stack->key = 0;
    for (stack->depth = 0; at < count; stack->depth++) {
        uintptr_t address = stack->addresses[stack->depth] = (uintptr_t)addresses[at++];
        while (!reader->failed && word(reader, (uintptr_t)place, 8) != address) place++;
        Dl_info found;
        if (reader->failed || !dladdr((void *)address, &found)) break;
        stack->places[stack->depth] = place++;
        stack->key = mix(stack->key, address) & ~HELPER;
        // The program's own name is as it was typed, which may be no path.
        int is_program = !strcmp(found.dli_fname, program_invocation_name);
        char *path = realpath(is_program ? "/proc/self/exe" : found.dli_fname, NULL);
        uint64_t *frame = frames[stack->depth];
        frame[0] = define_text_at((uintptr_t)path, 1);
        const Elf64_Ehdr *binary = found.dli_fbase;
        frame[1] = binary->e_type == ET_EXEC ? address : address - (uintptr_t)binary;
        frame[2] = define_text_at((uintptr_t)found.dli_sname, 1);
        free(path);
    }
    if (stack->key) gg_define(BLOB_NATIVE_STACK, stack->key, frames, stack->depth * sizeof *frames);
}

// Unwinding takes longer than a launch. So a stack is known again by its return addresses being in place.
static __attribute__((no_sanitize("address"))) uint64_t native_stack(void) {
    static __thread Unwound known[NATIVE_KEPT];
    static __thread unsigned count;
    uintptr_t *base = __builtin_frame_address(0);
    EACH(stack, known) {
        if (stack->base != base) continue;
        int same = 0;
        while (same < stack->depth && *stack->places[same] == stack->addresses[same]) same++;
        if (same && same == stack->depth && is_defined(stack->key)) return stack->key;
    }
    Reader *reader = new_reader();
    if (!reader) return 0;
    Unwound *stack = &known[count++ % NATIVE_KEPT];
    unwind(stack, base, __builtin_return_address(0), reader);
    free(reader);
    return stack->key;
}
#else
static uint64_t native_stack(void) { return 0; }
#endif

// The stack of the calling thread, whose frames cannot change meanwhile. It is sampled from then on.
uint64_t own_stack(void) {
    static int helper_was_last;
    static __thread int is_helper = -1;
    if (!LOAD(has_looked)) return 0;
    if (!this_thread_state) return native_stack();
    // As Python ends, it frees the frames of its daemon threads, even of those that are in here.
    int walks = LOAD(careful_walks);
    if (walks < 0 || !is_initialised()) return 0;
    // Autograd's threads work for one that waits in `backward`. That one's stack is taken as they begin.
    if (is_helper < 0) is_helper = thread_is_named(settings.helper_thread);
    if (LOAD(helper_was_last) != is_helper) {
        STORE(helper_was_last, is_helper);
        if (is_helper) sample_all(1);
    }
    uintptr_t thread_state = (uintptr_t)this_thread_state(), module = LOAD(module_code);
    uint64_t key = 0;
    if (!thread_state) return HELPER;
    // The first walks test the layout, and one failure ends all stacks.
    if (walks >= CAREFUL_WALKS) {
        key = walk(NULL, thread_state);
    } else if (!walk_carefully(thread_state, 0, &key)) {
        STORE(careful_walks, NO_STACKS);
        return 0;
    } else if (key) {
        ADD(careful_walks, 1);
    }
    if (module != LOAD(module_code)) return own_stack();  // this time with its modules
    if (is_helper || !key) return key | HELPER;
    if (!is_sampled()) become_sampled(thread_state);
    return key;
}

void forget_threads(void) {
    memset(sampled, 0, sizeof sampled);
    is_sampling = 0;
}
