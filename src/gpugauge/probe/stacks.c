// Stacks of Python's frames, read without the GIL, and of native code. A stack's key is a hash of its frames.
#include "probe.h"

enum { MOST_FRAMES = 512, CAREFUL_WALKS = 32, PAGE = 4096, TYPE = 8, LENGTH = 16, TYPE_NAME = 24, STATE = 32, BYTES = 32, FIRST_SHIM = 3 };
#define HELPER (uint64_t)1  // set in the key of a thread that works for another
typedef struct { uint64_t code, instruction, self; } Frame;
// A careful reader copies whole pages with a system call, so that a wrong address is an error and not a crash.
typedef struct { int failed; uintptr_t held[8]; char pages[8][PAGE]; } Reader;

static const PythonLayout *python;
static void *(*this_thread_state)(void);
static uintptr_t code_type, text_type, bytes_type, module_code;
static int careful_walks, is_sampling;
static struct Sampled { uint32_t thread, state; uintptr_t thread_state, id; uint64_t last; } sampled[16];
static __thread struct Sampled *own_slot;

static void fetch(Reader *reader, void *to, uintptr_t from, size_t size) {
    uintptr_t page = from & -(uintptr_t)PAGE, place = page / PAGE % COUNT(reader->held);
    if (!reader) memcpy(to, (void *)from, size);
    else if (from + size > page + PAGE) reader->failed |= !copy_safely(to, from, size);
    else if (page && (reader->held[place] == page || copy_safely(reader->pages[place], page, PAGE))) reader->held[place] = page, memcpy(to, reader->pages[place] + from - page, size);
    else reader->failed = 1;
}

static inline uintptr_t word(Reader *reader, uintptr_t address, size_t size) {
    uintptr_t value = 0;
    if (reader) fetch(reader, &value, address, size);
    else memcpy(&value, (void *)address, size);
    return value;
}

// The key of a C string at an address that may be wrong. The address itself is a quicker key, but it may be used again.
uint64_t define_text_at(uintptr_t address, int by_content) {
    if (!by_content && is_defined(address)) return address;
    char text[8 * PAGE + 1];
    size_t size = 0;
    for (size_t part; part = PAGE - (address + size) % PAGE, size + part < sizeof text && copy_safely(text + size, address + size, part);) {
        size_t length = strnlen(text + size, part);
        size += length;
        if (length < part) break;
    }
    return !size ? 0 : by_content ? define_bytes(text, size) : (gg_define(BLOB_TEXT, address, text, size), address);
}

// The key of a str's or a bytes object's content, and the bytes that each of its characters takes.
static void define_object(Reader *reader, uintptr_t field, uintptr_t type, uint64_t *key_and_width) {
    uintptr_t object = word(reader, field, 8), state = word(reader, object + STATE, 1), width = type == bytes_type ? 1 : state >> 2 & 7;
    size_t size = word(reader, object + LENGTH, 8) * width;
    char *content = word(reader, object + TYPE, 8) == type && size < 1 << 20 ? malloc(size + 1) : NULL;
    uintptr_t start = object + (type == bytes_type ? BYTES : state & 64 ? python->ascii_text : python->other_text);
    if (content && copy_safely(content, start, size)) key_and_width[0] = define_bytes(content, size), key_and_width[1] = width;
    free(content);
}

// An address is used again once its code is freed, so the key also holds what tells one code object from the next.
static inline uint64_t code_key(Reader *reader, uintptr_t code) {
    return mix(code + word(reader, code + python->name, 8) * 31, word(reader, code + python->stamp, 4) << 32 | word(reader, code + python->first_line, 4));
}

static void define_stack(uint64_t key, Frame *frames, int depth) {
    Reader *reader = calloc(1, sizeof *reader);
    for (Frame *frame = frames; reader && frame < frames + depth; frame++) {
        uintptr_t code = frame->code;
        if (frame->self) frame->self = define_text_at(word(reader, word(reader, frame->self + TYPE, 8) + TYPE_NAME, 8), 1);
        if (is_defined(frame->code = code_key(reader, code))) continue;
        uint64_t parts[8] = {word(reader, code + python->first_line, 4), [7] = !python->bytecode};
        define_object(reader, code + python->file, text_type, parts + 1);
        define_object(reader, code + python->name, text_type, parts + 3);
        define_object(reader, code + python->line_table, bytes_type, parts + 5);
        if (parts[3] == define_bytes(python->module_call, strlen(python->module_call))) STORE(module_code, code);
        gg_define(BLOB_CODE, frame->code, parts, sizeof parts);
    }
    if (reader) gg_define(BLOB_STACK, key, frames, depth * sizeof *frames);
    free(reader);
}

// Gives 0 for a thread that runs no Python. Another thread's frames can change meanwhile, so they are all read first.
static inline __attribute__((always_inline)) uint64_t walk(Reader *reader, uintptr_t thread_state) {
    Frame frames[MOST_FRAMES];
    int depth = 0, steps = 0;
    uintptr_t at = word(reader, thread_state + python->frame, 8), module = LOAD(module_code);
    if (at && python->frame_is_indirect) at = word(reader, at + python->frame_in_cframe, 8);
    for (; at && depth < MOST_FRAMES && steps++ < 2 * MOST_FRAMES; at = word(reader, at + python->previous, 8)) {
        if (python->owner && word(reader, at + python->owner, 1) >= FIRST_SHIM) continue;
        uintptr_t code = word(reader, at + python->code, 8) & -(uintptr_t)8;
        uint64_t instruction = python->bytecode ? word(reader, at + python->instruction, 8) - code - python->bytecode : 2 * word(reader, at + python->instruction, 4);
        frames[depth++] = (Frame){code, instruction, code == module ? word(reader, at + python->locals, 8) & -(uintptr_t)8 : 0};
    }
    uint64_t key = 0;
    for (Frame *frame = frames; frame < frames + depth; frame++) {
        if (word(reader, frame->code + TYPE, 8) != code_type) return reader ? reader->failed = 1 : 0, 0;
        key = mix(key, code_key(reader, frame->code) + frame->instruction + (frame->self << 16)) & ~HELPER;
    }
    if (reader && reader->failed) return 0;
    if (key && !is_defined(key)) define_stack(key, frames, depth);
    return key;
}

static uint64_t walk_carefully(uintptr_t thread_state, uintptr_t id, int *failed) {
    Reader *reader = malloc(sizeof *reader);
    if (!reader) return *failed = 1, 0;
    reader->failed = 0, memset(reader->held, 0, sizeof reader->held);
    uintptr_t module = LOAD(module_code);
    uint64_t key = id && word(reader, thread_state + python->thread_id, 8) != id ? 0 : walk(reader, thread_state);
    if (key && module != LOAD(module_code)) key = walk(reader, thread_state);
    *failed = reader->failed;
    free(reader);
    return key;
}

// Only changes are written, and the state of things now and then, for a reader that has just begun.
static void sample(struct Sampled *slot, int always) {
    uint32_t thread = LOAD(slot->thread), state = LOAD(slot->state);
    int failed = !thread;
    int64_t time_ns = now_ns();
    uint64_t stack = thread ? walk_carefully(LOAD(slot->thread_state), LOAD(slot->id), &failed) : 0;
    if (failed || (__atomic_exchange_n(&slot->last, stack + state, __ATOMIC_RELAXED) == stack + state && !always)) return;
    put(ROWS, WANT_STACKS, &(Row){ROW_SAMPLE, thread, time_ns, 0, 0, 0, stack, state, 0}, sizeof(Row));
}

static void *keep_sampling(void *unused) {
    for (uint32_t turn = 0; gg_wanted() & WANT_STACKS && LOAD(careful_walks) >= 0; sleep_us(settings.sample_us), turn++)
        EACH(slot, sampled) sample(slot, turn % 64 == 0);
    STORE(is_sampling, 0);
    return unused;
}

void start_sampling(void) {
    void *library = NULL;
#ifdef _WIN32
    for (char minor = 10, name[16]; minor < 20 && !library; minor++) sprintf(name, "python3%d.dll", minor), library = open_library(name, 1);
#endif
    const char *(*version)(void) = find_symbol(library, "Py_GetVersion");
    if (version && !this_thread_state) {
        code_type = (uintptr_t)find_symbol(library, "PyCode_Type"), text_type = (uintptr_t)find_symbol(library, "PyUnicode_Type");
        bytes_type = (uintptr_t)find_symbol(library, "PyBytes_Type");
        EACH(layout, settings.pythons) if (*layout->version && !strncmp(version(), layout->version, strlen(layout->version))) python = layout;
        if (!python) careful_walks = -1;
        STORE(this_thread_state, find_symbol(library, "PyGILState_GetThisThreadState"));
    }
    if (python && settings.sample_us && !__atomic_exchange_n(&is_sampling, 1, __ATOMIC_ACQ_REL)) start_thread(keep_sampling);
}

// The garbage collector's callback says when it starts and stops.
EXPORT void gg_set_state(uint32_t state) {
    if (own_slot && LOAD(own_slot->thread) == thread_id() && gg_wanted() & WANT_STACKS) {
        STORE(own_slot->state, state), STORE(own_slot->last, 1);
        put(ROWS, WANT_STACKS, &(Row){ROW_SAMPLE, thread_id(), now_ns(), 0, 0, 0, own_stack(), state, 0}, sizeof(Row));
    }
}

#ifdef __GLIBC__
#include <execinfo.h>
// Unwinding takes longer than a launch. So the places of the return addresses on the stack are kept, and compared next time.
static uint64_t native_stack(void) {
    enum { DEPTH = 24 };
    static __thread struct Known { uint64_t key; int depth; uintptr_t *base, *places[DEPTH]; void *addresses[DEPTH]; } *known;
    static __thread unsigned count;
    uintptr_t *base = __builtin_frame_address(0), *place = base;
    if (!known && !(known = calloc(128, sizeof *known))) return 0;
    struct Known *entry = known;
    for (int same; entry < known + 128 && entry->base; entry++) {
        for (same = 1; entry->base == base && same < entry->depth && *entry->places[same] == (uintptr_t)entry->addresses[same];) same++;
        if (same == entry->depth && is_defined(entry->key)) return entry->key;
    }
    entry = known + count++ % 128;
    int depth = backtrace(entry->addresses, DEPTH);
    uint64_t frames[DEPTH][3] = {{0}};
    for (entry->key = 0, entry->base = base, entry->depth = 1; entry->depth < depth; entry->depth++) {
        uintptr_t address = (uintptr_t)entry->addresses[entry->depth], page[PAGE / 8], *end = place;
        for (; place < end || (copy_safely(page, (uintptr_t)place & -PAGE, PAGE) && (end = (uintptr_t *)(((uintptr_t)place | (PAGE - 1)) + 1))); place++)
            if (page[(uintptr_t)place % PAGE / 8] == address) break;
        Dl_info found;
        if (place >= end || !dladdr((void *)address, &found)) break;
        entry->places[entry->depth] = place++, entry->key = mix(entry->key, address) & ~HELPER;
        uint64_t *frame = frames[entry->depth - 1];
        char path[PAGE] = "";
        if (!strchr(found.dli_fname, '/') || !realpath(found.dli_fname, path)) readlink("/proc/self/exe", path, PAGE - 1) < 0 ? *path = 0 : 0;
        frame[0] = define_bytes(path, strlen(path)), frame[1] = address - (((uint16_t *)found.dli_fbase)[8] == 2 /* ET_EXEC */ ? 0 : (uintptr_t)found.dli_fbase);
        frame[2] = found.dli_sname ? define_text_at((uintptr_t)found.dli_sname, 1) : 0;
    }
    if (entry->key) gg_define(BLOB_NATIVE_STACK, entry->key, frames, (entry->depth - 1) * sizeof *frames);
    return entry->key;
}
#else
static uint64_t native_stack(void) { return 0; }
#endif

// The stack of the calling thread, which is sampled from then on. The first walks test the layout, and one failure ends them.
uint64_t own_stack(void) {
    static uint32_t last_thread, slots_taken;
    static __thread int is_helper = -1;
    if (!LOAD(this_thread_state)) return native_stack();
    int walks = LOAD(careful_walks), failed = 0;
    if (walks < 0) return 0;
    uint32_t thread = thread_id();
    if (is_helper < 0) is_helper = thread_is_named(settings.helper_thread);
    // Autograd's threads work for one that waits in `backward`, and its stack is theirs.
    if (LOAD(last_thread) != thread) {
        uint32_t other = __atomic_exchange_n(&last_thread, is_helper ? 0 : thread, __ATOMIC_RELAXED);
        if (is_helper && other) EACH(slot, sampled) sample(slot, 1);
    }
    uintptr_t thread_state = (uintptr_t)this_thread_state(), module = LOAD(module_code);
    if (!thread_state) return HELPER;
    uint64_t key = walks < CAREFUL_WALKS ? walk_carefully(thread_state, 0, &failed) : walk(NULL, thread_state);
    if (failed) STORE(careful_walks, INT32_MIN);
    else if (key && walks < CAREFUL_WALKS) ADD(careful_walks, 1);
    else if (module != LOAD(module_code)) key = walk(NULL, thread_state);
    if (key && !is_helper && !(own_slot && LOAD(own_slot->thread) == thread)) {
        own_slot = sampled + ADD(slots_taken, 1) % COUNT(sampled);
        STORE(own_slot->thread, 0), STORE(own_slot->state, 0), STORE(own_slot->thread_state, thread_state);
        STORE(own_slot->id, word(NULL, thread_state + python->thread_id, 8)), STORE(own_slot->thread, thread);
    }
    return failed ? 0 : key | (is_helper || !key);
}

void forget_threads(void) { memset(sampled, 0, sizeof sampled), own_slot = NULL, is_sampling = 0; }
