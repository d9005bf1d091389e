// The probe's side of CUPTI: its buffers, its callbacks, and switching both to what the readers want.
#include "probe.h"

#include <time.h>

// Numbers and structs from CUPTI's headers. A test checks them against every release.
enum { DRIVER = 1, RUNTIME = 2, RESOURCE = 3, MODULE_PROFILED = 8, NODE_CREATED = 13, NODE_CLONED = 20 };
enum { SERIAL_KERNEL = 3, MIGRATION = 25, ZEROED_BUFFERS = 5, FORCED = 1, OUT_OF_MEMORY = 2 };

typedef struct {
    uint32_t is_exit;
    const char *function;
    const uint64_t *arguments;
    const int *result;
    const char *symbol;
    void *context;
    uint32_t context_id;
    int64_t *start_ns;  // ours to keep from the call's start to its end
    uint32_t correlation;
} Call;

typedef struct { void *context, *stream, *described; } Resource;
typedef struct { void *graph, *original_graph, *node, *original_node; } Graph;
typedef struct { uint32_t id; size_t size; const char *cubin; } Module;

#define FUNCTIONS(F)                                          \
    F(GetVersion, uint32_t *)                                 \
    F(Subscribe, void **, void *, void *)                     \
    F(Unsubscribe, void *)                                    \
    F(EnableCallback, uint32_t, void *, int, uint32_t)        \
    F(GetCallbackName, int, uint32_t, const char **)          \
    F(GetGraphNodeId, void *, uint64_t *)                     \
    F(ActivityEnable, int)                                    \
    F(ActivityDisable, int)                                   \
    F(ActivityFlushAll, uint32_t)                             \
    F(ActivityGetNextRecord, char *, size_t, char **)         \
    F(ActivityRegisterCallbacks, void *, void *)              \
    F(ActivityRegisterTimestampCallback, int64_t (*)(void))   \
    F(ActivitySetAttribute, int, size_t *, void *)            \
    F(ActivityGetNumDroppedRecords, void *, uint32_t, size_t *) \
    F(ActivityConfigureUnifiedMemoryCounter, void *, uint32_t)
#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
#define FIND(name, ...) if (!(cupti.name = find_symbol(library, "cupti" #name))) return 0;
static struct { FUNCTIONS(DECLARE) } cupti;

enum { MOST_CALLS = 1200, BUFFER_BYTES = 4 << 20, BUFFERS_KEPT = 8, AHEAD_BYTES = 128 << 10 };
enum { MOST_SHORT_BUFFERS = 64, TURN_US = 5000, SILENT_TURNS = 2000 };

typedef struct Buffer {
    struct Buffer *next;
    int64_t lent_ns;
    size_t valid;
    char *shipped;                            // the last record that the readers have
    char bytes[BUFFER_BYTES + RECORD_BYTES];  // a record is copied as RECORD_BYTES, whatever its size
} Buffer;

// Held around our calls into CUPTI, and to change the variables below it. No callback takes it.
static Lock driving = UNLOCKED;
int is_flushing;
static int is_loaded, is_unusable, has_faulted, traces_migrations;
static uint32_t applied, version;  // `applied` is what CUPTI has been switched to
static void *subscriber;
static uint8_t call_flags[RUNTIME + 1][MOST_CALLS];

// Guards the three lists. CUPTI's callbacks take it, so it is never held across a call into CUPTI.
static Lock lending = UNLOCKED;
static Buffer *lent, *full, *spare;
static unsigned buffer_count;

static __thread uint32_t correlation;  // of the call that this thread is in
static __thread int is_ours;           // the flushing thread, whose calls are not the program's

static void lend(char **bytes, size_t *size, size_t *most_records) {
    take_lock(&lending);
    Buffer *buffer = spare;
    if (buffer) spare = buffer->next;
    else if (buffer_count < settings.most_buffers && (buffer = calloc(1, sizeof *buffer))) buffer_count++;
    if (buffer) {
        buffer->lent_ns = now_ns();
        buffer->next = lent;
        lent = buffer;
    }
    *most_records = 0;
    for (int slot = 0; slot < CHANNELS && buffer_count < MOST_SHORT_BUFFERS; slot++)
        *most_records = (size_t)LOAD(channel_at(slot)->most_records) ?: *most_records;
    drop_lock(&lending);
    *bytes = buffer ? buffer->bytes : NULL;
    *size = buffer ? BUFFER_BYTES : 0;
}

// A buffer that another profiler lent is left alone.
static void take_back(void *context, uint32_t stream, char *bytes, size_t size, size_t valid) {
    (void)context, (void)stream, (void)size;
    take_lock(&lending);
    Buffer **link = &lent, **last = &full;
    while (*link && (*link)->bytes != bytes) link = &(*link)->next;
    while (*last) last = &(*last)->next;
    Buffer *buffer = *link;
    if (buffer) {
        *link = buffer->next;
        buffer->next = NULL;
        buffer->valid = valid;
        buffer->shipped = NULL;
        STORE(*last, buffer);
    }
    drop_lock(&lending);
}

// Copies a buffer's records out, with a key in place of each name. Gives 0 if the rest must wait for room.
static int ship(Buffer *buffer) {
    static uint64_t batch[256][RECORD_BYTES / 8];
    struct { uintptr_t address, key; } names[256] = {{0}};
    while (buffer->valid) {
        char *record = buffer->shipped;
        size_t count = 0;
        while (count < COUNT(batch) && !cupti.ActivityGetNextRecord(buffer->bytes, buffer->valid, &record)) {
            uint64_t *copy = memcpy(batch[count++], record, RECORD_BYTES);
            EACH(rule, settings.kinds) {
                if (!rule->name_offset || rule->kind != (uint32_t)copy[0]) continue;
                uint64_t *name = &copy[rule->name_offset / 8];
                __typeof__(&*names) known = &names[mix(0, *name) % COUNT(names)];
                if (known->address != *name) known->key = define_text_at(known->address = *name, 1);
                *name = known->key;
            }
        }
        if (count && !put(RING_RECORDS, 0, batch, count * RECORD_BYTES)) return 0;
        if (count < COUNT(batch)) break;
        buffer->shipped = record;
    }
    return 1;
}

// Ships what has come back. Gives the time before which every record has been shipped. `driving` is held.
static int64_t ship_all(void) {
    int64_t settled_ns = now_ns();
    for (Buffer *buffer; (buffer = LOAD(full)) && ship(buffer);) {
        memset(buffer->bytes, 0, buffer->valid);  // CUPTI would do it on the thread that launches
        take_lock(&lending);
        STORE(full, buffer->next);
        if (buffer_count > BUFFERS_KEPT && spare) {
            buffer_count--;
        } else {
            buffer->next = spare;
            spare = buffer;
            buffer = NULL;
        }
        drop_lock(&lending);
        free(buffer);
    }
    take_lock(&lending);
    Buffer *unshipped[] = {lent, full};
    EACH(list, unshipped)
        for (Buffer *buffer = *list; buffer; buffer = buffer->next)
            if (buffer->lent_ns < settled_ns) settled_ns = buffer->lent_ns;
    drop_lock(&lending);
    size_t dropped = 0;
    if (applied) cupti.ActivityGetNumDroppedRecords(NULL, 0, &dropped);
    for (int slot = 0; slot < CHANNELS; slot++) {
        ADD(channel_at(slot)->lost, dropped);
        STORE(channel_at(slot)->settled_ns, settled_ns);
    }
    return settled_ns;
}

// A plain flush closes the open buffers, and gives back those whose work has all ended. A forced one gives
// back all, without the times of work that has not ended.
EXPORT int64_t gg_flush(int forced) {
    take_lock(&driving);
    if (applied) cupti.ActivityFlushAll(forced);
    int64_t settled_ns = ship_all();
    drop_lock(&driving);
    return settled_ns;
}

EXPORT int gg_has_backlog(void) { return !!LOAD(full); }
EXPORT void gg_free(void *cubin) { free(cubin); }

// A cubin can be larger than a ring, so its reader, which is in this process, gets the address of a copy.
static void hear_module(const Module *module) {
    uint64_t key = mix(ROW_CUBIN, module->id);
    void *copy = is_defined(key) ? NULL : malloc(module->size);
    if (!copy) return;
    gg_define(BLOB_TEXT, key, "", 0);
    memcpy(copy, module->cubin, module->size);
    Row row = {.kind = ROW_CUBIN, .first = (uintptr_t)copy, .second = module->size};
    put(RING_ROWS, WANT_CUBINS, &row, sizeof row);
}

static void hear_node(const Graph *graph, int is_clone) {
    Row row = {.kind = is_clone ? ROW_CLONE : ROW_NODE, .start_ns = now_ns(), .second = correlation};
    cupti.GetGraphNodeId(graph->node, &row.id);
    if (is_clone) cupti.GetGraphNodeId(graph->original_node, &row.first);
    else row.stack = own_stack();
    put(RING_ROWS, WANT_NODES, &row, sizeof row);
}

static void hear_call(int domain, uint32_t id, const Call *call) {
    uint32_t all = LOAD(applied), flags = call_flags[domain][id];
    int error = call->is_exit && domain == DRIVER ? *call->result : 0;
    correlation = call->is_exit ? 0 : call->correlation;
    if (is_ours || (call->is_exit && !error && !(flags & CALL_TIMED) && !(all & WANT_ALL_CALLS))) return;
    Row row = {.thread = thread_id(), .id = call->correlation, .text = (uint64_t)domain << 32 | id};
    if (call->is_exit) row.end_ns = now_ns();
    if (all & WANT_STACKS) row.stack = own_stack();  // before the start, so any samples that it takes are too
    if (call->is_exit) {
        row.kind = ROW_EXIT;
        row.start_ns = *call->start_ns;
        if (error) {
            row.first = error == OUT_OF_MEMORY && flags & CALL_ALLOCATES ? call->arguments[1] : 0;
            row.second = UINT64_MAX;
        } else if (flags & CALL_ALLOCATES) {
            row.first = *(uint64_t *)call->arguments[0];
            row.second = call->arguments[1];
        } else if (flags & CALL_FREES) {
            row.first = call->arguments[0];
        }
        // After a bad address, an assertion or the like, no work ends any more.
        if (error == 700 || error == 710 || (error >= 714 && error <= 719)) STORE(has_faulted, 1);
    } else {
        row.start_ns = *call->start_ns = now_ns();
        if (flags & CALL_NAMES_KERNEL && call->symbol) row.first = define_text_at((uintptr_t)call->symbol, 0);
        if (flags || all & WANT_ALL_CALLS) tell_operator(row.start_ns);
    }
    if (!is_defined(row.text)) gg_define(BLOB_TEXT, row.text, call->function, strlen(call->function));
    put(RING_ROWS, WANT_CALLS, &row, sizeof row);
}

static void hear(void *unused __attribute__((unused)), int domain, uint32_t id, const void *data) {
    if (domain != RESOURCE) hear_call(domain, id, data);
    else if (id == MODULE_PROFILED) hear_module(((const Resource *)data)->described);
    else hear_node(((const Resource *)data)->described, id == NODE_CLONED);
}

// Gives CUPTI's error. It cannot trace kernels in both of its ways at once, which shows another profiler.
static int move_in(void) {
    int error = cupti.ActivityEnable(SERIAL_KERNEL);
    if (error) return error;
    cupti.ActivityDisable(SERIAL_KERNEL);
    if (cupti.Subscribe(&subscriber, hear, NULL)) subscriber = NULL;
    cupti.ActivityRegisterTimestampCallback(now_ns);
    cupti.ActivitySetAttribute(ZEROED_BUFFERS, &(size_t){1}, &(uint8_t){1});
    return cupti.ActivityRegisterCallbacks(lend, take_back);
}

static int64_t wall_clock_ns(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return now.tv_sec * 1000ll * MS + now.tv_nsec;
}

// Leaves CUPTI as other profilers expect to find it.
static void move_out(void) {
    cupti.ActivityFlushAll(FORCED);
    if (subscriber) cupti.Unsubscribe(subscriber);
    cupti.ActivityRegisterTimestampCallback(wall_clock_ns);
    cupti.ActivitySetAttribute(ZEROED_BUFFERS, &(size_t){1}, &(uint8_t){0});
    take_lock(&lending);
    lent = NULL;  // another profiler has taken any that are left, and may still write to them
    drop_lock(&lending);
    ship_all();
}

static int traces_call(uint32_t want, int domain, uint32_t id) {
    return want & WANT_ALL_CALLS || (want & WANT_CALLS && call_flags[domain][id]);
}

static void switch_callbacks(uint32_t was, uint32_t want) {
    for (int domain = DRIVER; domain <= RUNTIME; domain++)
        for (uint32_t id = 1; id < MOST_CALLS; id++)
            if (traces_call(want, domain, id) != traces_call(was, domain, id))
                cupti.EnableCallback(traces_call(want, domain, id), subscriber, domain, id);
    cupti.EnableCallback(!!(want & WANT_NODES), subscriber, RESOURCE, NODE_CREATED);
    cupti.EnableCallback(!!(want & WANT_NODES), subscriber, RESOURCE, NODE_CLONED);
    cupti.EnableCallback(!!(want & WANT_CUBINS), subscriber, RESOURCE, MODULE_PROFILED);
}

// The collector has no CUDA of its own, and would number the devices in another way.
// Gives 0 until the driver has started.
static int tell_devices(void) {
    if (is_defined(mix(BLOB_DEVICE, 0))) return 1;
    void *driver = open_library("libcuda.so.1", 1) ?: open_library("nvcuda.dll", 1);
    if (!driver) return 0;
    int (*count_of)(int *) = find_symbol(driver, "cuDeviceGetCount");
    int (*release_of)(int *) = find_symbol(driver, "cuDriverGetVersion");
    int (*name_of)(char *, int, int) = find_symbol(driver, "cuDeviceGetName");
    int (*uuid_of)(char *, int) = find_symbol(driver, "cuDeviceGetUuid_v2");
    int (*memory_of)(size_t *, int) = find_symbol(driver, "cuDeviceTotalMem_v2");
    int count, was_ours = is_ours;
    is_ours = 1;
    if (!uuid_of || count_of(&count)) count = 0;
    for (int index = 0; index < count; index++) {
        struct { int index, release; size_t memory; char uuid[16], name[256]; } device = {.index = index};
        release_of(&device.release);
        memory_of(&device.memory, index);
        uuid_of(device.uuid, index);
        name_of(device.name, sizeof device.name, index);
        gg_define(BLOB_DEVICE, mix(BLOB_DEVICE, index), &device, sizeof device);
    }
    is_ours = was_ours;
    return count;
}

// CUPTI refuses until the driver has started, and for good on a system without unified memory.
static void trace_migrations(void) {
    uint32_t counters[][4] = {{2, 1, 0, 1}, {2, 2, 0, 1}};  // on all devices, bytes to them and from them
    if (traces_migrations || !(applied & WANT_MIGRATIONS) || !tell_devices()) return;
    traces_migrations = 1;
    if (!cupti.ActivityConfigureUnifiedMemoryCounter(counters, COUNT(counters)))
        cupti.ActivityEnable(MIGRATION);
}

static int switch_to(uint32_t want) {
    uint32_t was = applied, added = want & ~was, removed = was & ~want;
    int error = want && !was ? move_in() : 0;
    if (error) return error;
    if (want & WANT_NODES) start_stacks();
    STORE(applied, want);
    // Calls are heard first and until last, so that no work comes without its launch.
    EACH(rule, settings.kinds) if (removed & rule->wanted) cupti.ActivityDisable(rule->kind);
    if (subscriber) switch_callbacks(was, want);
    EACH(rule, settings.kinds) if (added & rule->wanted && !error) error = cupti.ActivityEnable(rule->kind);
    if (removed & WANT_MIGRATIONS && SWAP(traces_migrations, 0)) cupti.ActivityDisable(MIGRATION);
    if (was && !want) move_out();
    return error;
}

// A collector that has not read for two seconds, if there is one. It may have died.
static Header *silent_collector(void) {
    for (int slot = 0; slot < CHANNELS; slot++) {
        Header *channel = channel_at(slot);
        if (channel->remote && now_ns() - (LOAD(channel->read_ns) ?: channel->opened_ns) > 2000ll * MS)
            return channel;
    }
    return NULL;
}

// Applies what collectors have come to want, and gives up on a dead one. Gives whether any is left.
static int follow_collectors(void) {
    // Silence counts in our own turns, since after Ctrl+Z a collector has been stopped as long as we have.
    static int silent_turns;
    Header *silent = silent_collector();
    silent_turns = silent ? silent_turns + 1 : 0;
    int any = 0, changed = silent_turns > SILENT_TURNS;
    if (changed) {
        STORE(silent->abandoned, 1);
        gg_close(silent);
    }
    for (int slot = 0; slot < CHANNELS; slot++) {
        Header *channel = channel_at(slot);
        any |= channel->remote;
        // A page's first write takes as long as several launches, so it is done here, a little ahead.
        RingState *rows = &channel->rings[RING_ROWS];
        uint64_t reached = LOAD(rows->head) / AHEAD_BYTES * AHEAD_BYTES;
        if (channel->remote && reached + 2 * AHEAD_BYTES <= rows->size)
            populate((char *)channel + rows->offset + reached, 2 * AHEAD_BYTES);
        changed |= channel->remote && LOAD(channel->wanted) != LOAD(channel->applied);
    }
    if (changed) gg_apply();
    return any;
}

// Runs while there is a collector. It flushes often, so that little is lost if the process is killed.
static void *keep_flushing(void *unused) {
    is_ours = 1;
    for (int64_t flushed_ns = now_ns(), going = 1; going; sleep_us(TURN_US)) {
        if (LOAD(ending_signal)) gg_finish(0, EXITING);
        take_lock(&driving);
        int has_records = applied && !(applied & WANT_ALONE) && (applied & ~WANT_NODES || LOAD(lent));
        if (has_records && now_ns() - flushed_ns > (int64_t)settings.flush_ms * MS) {
            cupti.ActivityFlushAll(0);
            flushed_ns = now_ns();
        }
        if (applied) tell_devices();
        trace_migrations();
        if (!is_unusable) ship_all();
        if (applied & WANT_STACKS) start_stacks();
        drop_lock(&driving);
        if (follow_collectors() && !LOAD(is_unusable)) continue;
        // One may have come since. `gg_apply` starts a thread for it, unless that finds this one running.
        STORE(is_flushing, 0);
        going = follow_collectors() && !LOAD(is_unusable) && !SWAP(is_flushing, 1);
    }
    return unused;
}

// Makes CUPTI trace what the readers want now. Gives CUPTI's error, or 0.
EXPORT int gg_apply(void) {
    take_lock(&driving);
    int error = 0;
    if (is_loaded && !is_unusable) {
        uint32_t wanted[CHANNELS];  // read first, so that a change meanwhile does not count as applied
        for (int slot = 0; slot < CHANNELS; slot++) wanted[slot] = LOAD(channel_at(slot)->wanted);
        error = switch_to(gg_wanted() & ~WANT_RANGES);
        for (int slot = 0; slot < CHANNELS; slot++) {
            Header *channel = channel_at(slot);
            STORE(channel->cupti_version, version);
            STORE(channel->subscribed, !!subscriber);
            if (channel->applied != wanted[slot]) STORE(channel->applied_ns, now_ns());
            STORE(channel->applied, wanted[slot]);
            if (channel->remote && !SWAP(is_flushing, 1)) {
                start_thread(keep_flushing);
                watch_process(1);
            }
        }
    }
    drop_lock(&driving);
    char number[16];
    snprintf(number, sizeof number, "%d", error);
    if (error) tell_fact("cupti_error", number);
    return error;
}

// Saves all finished work, after waiting up to `patience_ms` for the rest. Once the process is EXITING, we
// keep out of CUPTI, which is being torn down. Without a flushing thread, this is safe in a signal handler.
EXPORT void gg_finish(int patience_ms, int stage) {
    int64_t asked_ns = now_ns();
    if (LOAD(is_flushing)) {
        while (gg_flush(0) < asked_ns && now_ns() < asked_ns + (int64_t)patience_ms * MS) {
            if (LOAD(ending_signal) || LOAD(has_faulted) || silent_collector()) break;
            sleep_us(1000);
        }
        gg_flush(FORCED);
        take_lock(&driving);
        while (LOAD(full) && !silent_collector() && now_ns() < asked_ns + 4ll * settings.patience_ms * MS) {
            sleep_us(1000);
            ship_all();
        }
        if (applied) tell_devices();
        if (stage == EXITING) {
            STORE(is_unusable, 1);
            STORE(applied, 0);
        }
        drop_lock(&driving);
    }
    for (int slot = 0; slot < CHANNELS; slot++)
        STORE(channel_at(slot)->ended_ns, stage == GOING_ON ? 0 : now_ns());
    end_by_signal();
}

// Uses the CUPTI that the program has loaded, since two cannot work side by side, or else the first of
// `paths`, which has one on each line. Gives whether it can be used.
EXPORT int gg_load_cupti(const char *paths) {
    if (is_loaded) return !is_unusable;
    void *library = NULL;
    EACH(name, settings.cupti_names) if (!library && **name) library = open_library(*name, 1);
    char path[4096];
    for (int length; !library && paths && sscanf(paths, " %4095[^\n]%n", path, &length) == 1; paths += length)
        library = open_library(path, 0);
    if (!library) return 0;
    FUNCTIONS(FIND)
    cupti.GetVersion(&version);
    for (uint32_t id = 1; id < MOST_CALLS; id++) {
        const char *name = NULL;
        if (cupti.GetCallbackName(DRIVER, id, &name) || !name) continue;
        EACH(rule, settings.calls) {
            if (!*rule->part || !strstr(name, rule->part)) continue;
            call_flags[DRIVER][id] = rule->flags;
            break;
        }
    }
    return is_loaded = 1;
}

// The driver calls this as it starts, since CUDA_INJECTION64_PATH names the probe.
EXPORT int InitializeInjection(void) {
    join_run();
    if (!gg_wanted()) return 1;
    if (gg_load_cupti(getenv("GPUGAUGE_CUPTI"))) gg_apply();
    else tell_fact("cupti_error", "absent");
    return 1;
}

// In a forked child. CUDA does not survive a fork once it has started.
void forget_cupti(void) {
    driving = lending = (Lock)UNLOCKED;
    is_unusable = is_loaded;
    is_flushing = applied = 0;
    lent = full = NULL;
}
