// What the probe's files share. protocol.py declares the same structs and numbers, and says what they mean.
//
// Drivers call the probe while they hold their own locks, and on threads that may hold the GIL. So it never
// takes the GIL, and never calls a driver while it holds a lock that a driver's callback takes.
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include <windows.h>
#define EXPORT __declspec(dllexport)
typedef SRWLOCK Lock;
#define UNLOCKED SRWLOCK_INIT
#define take_lock AcquireSRWLockExclusive
#define drop_lock ReleaseSRWLockExclusive
#else
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>
#define EXPORT __attribute__((visibility("default")))
typedef pthread_mutex_t Lock;
#define UNLOCKED PTHREAD_MUTEX_INITIALIZER
#define take_lock pthread_mutex_lock
#define drop_lock pthread_mutex_unlock
#endif

#define COUNT(array) (sizeof(array) / sizeof *(array))
// A loop in which `item` points at each element of an array.
#define EACH(item, array) for (__typeof__(&(array)[0]) item = (array); item < (array) + COUNT(array); item++)
// For variables that threads or processes share without a lock.
#define LOAD(variable) __atomic_load_n(&(variable), __ATOMIC_ACQUIRE)
#define STORE(variable, value) __atomic_store_n(&(variable), value, __ATOMIC_RELEASE)
#define SWAP(variable, value) __atomic_exchange_n(&(variable), value, __ATOMIC_ACQ_REL)
#define ADD(variable, value) __atomic_add_fetch(&(variable), value, __ATOMIC_RELAXED)

enum { VERSION = 1, RECORD_BYTES = 160, HELPER = 1, CHANNELS = 4, PAGE = 4096, MS = 1000000 };
enum { WANT_CALLS = 1, WANT_ALL_CALLS = 2, WANT_STACKS = 4, WANT_RANGES = 8, WANT_NODES = 16 };
enum { WANT_CUBINS = 32, WANT_ALONE = 64, WANT_MIGRATIONS = 128 };
enum { GOING_ON, ENDING, EXITING };
enum { RING_ROWS, RING_RECORDS, RING_BLOBS, RINGS };
enum { ROW_ENTER, ROW_EXIT, ROW_BEGIN, ROW_END, ROW_SAMPLE, ROW_NODE, ROW_CLONE, ROW_CUBIN, ROW_OPERATOR };
enum { ROW_BLOCK = 10, ROW_REFUSAL };
enum { BLOB_TEXT, BLOB_CODE, BLOB_STACK, BLOB_NATIVE_STACK, BLOB_DEVICE, BLOB_FACT };
enum { CALL_TRACED = 1, CALL_TIMED = 2, CALL_NAMES_KERNEL = 4, CALL_FREES = 8, CALL_ALLOCATES = 16 };

typedef struct {
    uint32_t kind, thread;
    int64_t start_ns, end_ns;
    uint64_t id, text, stack, first, second;
} Row;

typedef struct {
    uint64_t head, apart[7], tail, offset, size, dropped, unused[4];
} RingState;

typedef struct {
    uint32_t version, wanted, applied, abandoned, remote, cupti_version, subscribed, closed;
    int64_t opened_ns, applied_ns, settled_ns, ended_ns, read_ns, lost, most_records, unused[5];
    RingState rings[RINGS];
} Header;

typedef struct {
    char version[8], module_call[32];
    uint16_t thread_id, frame, frame_is_indirect, frame_in_cframe, previous, code, instruction, owner, locals;
    uint16_t bytecode, file, name, first_line, line_table, stamp, ascii_text, other_text, unused[3];
} PythonLayout;

typedef struct {
    uint32_t version, wanted, flush_ms, sample_us, patience_ms, most_buffers;
    uint64_t ring_bytes[RINGS];
    PythonLayout pythons[8];
    struct { char part[28]; uint32_t flags; } calls[32];
    struct { uint32_t kind, wanted, name_offset; } kinds[8];
    char variables[16][32], cupti_names[8][32], helper_thread[16];
} Settings;

// Keys are hashes made with this, one word at a time.
static inline uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15u;
    return hash ^ hash >> 32;
}

// system.c
extern int ending_signal;
int64_t now_ns(void);
uint32_t thread_id(void);
int thread_is_named(const char *prefix);
void sleep_us(int64_t microseconds);
void start_thread(void *(*run)(void *));
void *open_library(const char *name, int only_if_loaded);
void *find_symbol(void *library, const char *name);
int copy_safely(void *to, uintptr_t from, size_t size);
Header *share_memory(const char *folder, const Header *header, size_t size);
void unshare_memory(void *memory, size_t size);
void populate(void *memory, size_t size);
void watch_process(int endings);
void end_by_signal(void);

// channel.c
extern Settings settings;
Header *channel_at(int slot);
void join_run(void);
void forget_parent(void);
int put(int ring, uint32_t need, const void *data, size_t size);
int is_defined(uint64_t key);
uint64_t define_bytes(const void *bytes, size_t size);
uint64_t define_text_at(uintptr_t address, int by_content);
void tell_fact(const char *name, const char *value);
EXPORT uint32_t gg_wanted(void);
EXPORT void gg_define(uint32_t kind, uint64_t key, const void *bytes, size_t size);
EXPORT int64_t gg_mark(uint32_t kind, uint64_t id, const char *text, uint64_t first);
EXPORT void gg_close(Header *channel);

// stacks.c
uint64_t own_stack(void);
void start_stacks(void);
void forget_threads(void);

// ranges.c
void tell_operator(int64_t time_ns);

// cuda.c
extern int is_flushing;
void forget_cupti(void);
EXPORT int gg_apply(void);
EXPORT void gg_finish(int patience_ms, int stage);
