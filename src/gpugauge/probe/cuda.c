// The probe's side of CUPTI: its buffers, its callbacks, and switching both to what the readers want.
#include "probe.h"
#include <signal.h>
#include <time.h>

enum { DRIVER = 1, RUNTIME = 2, RESOURCE = 3, MODULE_PROFILED = 8, NODE_CREATED = 13, NODE_CLONED = 20, MOST_CALLS = 1200 };
enum { SERIAL_KERNEL = 3, MIGRATION = 25, NOT_COMPATIBLE = 14, ZEROED_BUFFERS = 5, FORCED = 1, BUFFER_BYTES = 4 << 20 };
typedef struct {
    uint32_t is_exit;
    const char *function;
    const uint64_t *arguments;
    const int *result;
    const char *symbol;
    void *context;
    uint32_t context_id;
    int64_t *ours;
    uint32_t correlation;
} Call;
typedef struct { void *graph, *original_graph, *node, *original_node; } Graph;
typedef struct { uint32_t id; size_t size; const char *cubin; } Module;
// A record is copied as RECORD_BYTES whatever its size, so there is room after the last.
typedef struct Buffer { struct Buffer *next; int64_t lent_ns; size_t valid; char *read, bytes[BUFFER_BYTES + RECORD_BYTES]; } Buffer;

#define FUNCTIONS(F) F(GetVersion, uint32_t *) F(Subscribe, void **, void *, void *) F(Unsubscribe, void *) \
    F(EnableCallback, uint32_t, void *, int, uint32_t) F(GetCallbackName, int, uint32_t, const char **) F(GetGraphNodeId, void *, uint64_t *) \
    F(ActivityEnable, int) F(ActivityDisable, int) F(ActivityFlushAll, uint32_t) F(ActivityGetNextRecord, char *, size_t, char **) \
    F(ActivityRegisterCallbacks, void *, void *) F(ActivityRegisterTimestampCallback, int64_t (*)(void)) F(ActivitySetAttribute, int, size_t *, void *) \
    F(ActivityGetNumDroppedRecords, void *, uint32_t, size_t *) F(ActivityConfigureUnifiedMemoryCounter, void *, uint32_t)
#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
#define FIND(name, ...) if (!(cupti.name = find_symbol(library, "cupti" #name))) return 0;
static struct { FUNCTIONS(DECLARE) } cupti;

int is_flushing;
static int is_loaded, is_unusable, has_faulted;
static uint32_t applied, version;
static void *subscriber;
static uint8_t call_flags[RESOURCE][MOST_CALLS];
// `driving` is held around our calls into CUPTI. Its callbacks take only `lending`, which is never held across one.
static Lock driving = UNLOCKED, lending = UNLOCKED;
static Buffer *lent, *full, *spare;
static unsigned buffer_count;
static __thread uint32_t correlation;
static __thread int is_ours;

static void lend(char **bytes, size_t *size, size_t *most_records) {
    take_lock(&lending);
    Buffer *buffer = spare;
    if (buffer) spare = buffer->next;
    else if (buffer_count < settings.most_buffers && (buffer = calloc(1, sizeof *buffer))) buffer_count++;
    if (buffer) buffer->lent_ns = now_ns(), buffer->next = lent, lent = buffer;
    drop_lock(&lending);
    *bytes = buffer ? buffer->bytes : NULL, *size = buffer ? BUFFER_BYTES : 0, *most_records = 0;
}

static void take_back(void *context, uint32_t stream, char *bytes, size_t size, size_t valid) {
    (void)context, (void)stream, (void)size;
    take_lock(&lending);
    Buffer **link = &lent, **last = &full, *buffer;
    while (*link && (*link)->bytes != bytes) link = &(*link)->next;
    while (*last) last = &(*last)->next;
    if ((buffer = *link)) *link = buffer->next, buffer->next = NULL, buffer->valid = valid, buffer->read = NULL, *last = buffer;
    drop_lock(&lending);
}

// Copies a buffer's records out, with a key in place of each name. Gives 0 if the readers have no room for the rest.
static int ship(Buffer *buffer) {
    static char batch[256][RECORD_BYTES];
    struct { const char *name; uint64_t key; } names[256] = {{0}};
    for (size_t count = COUNT(batch); count == COUNT(batch);) {
        char *record = buffer->read;
        for (count = 0; count < COUNT(batch) && buffer->valid && !cupti.ActivityGetNextRecord(buffer->bytes, buffer->valid, &record); count++) {
            memcpy(batch[count], record, RECORD_BYTES);
            EACH(kind, settings.kinds) if (kind->name_offset && kind->kind == *(uint32_t *)record) {
                const char *name = *(const char **)(record + kind->name_offset);
                __typeof__(&*names) known = names + mix(0, (uintptr_t)name) % COUNT(names);
                if (known->name != name) known->name = name, known->key = define_text_at((uintptr_t)name, 1);
                memcpy(batch[count] + kind->name_offset, &known->key, 8);
            }
        }
        if (count && !put(RECORDS, 0, batch, count * RECORD_BYTES)) return 0;
        buffer->read = record;
    }
    return 1;
}

// Ships what has come back. Gives the time before which every record has been shipped.
static int64_t ship_all(void) {
    int64_t settled_ns = now_ns();
    for (Buffer *buffer; (take_lock(&lending), buffer = full, drop_lock(&lending), buffer) && ship(buffer);) {
        memset(buffer->bytes, 0, buffer->valid);
        take_lock(&lending);
        full = buffer->next;
        if (buffer_count > 8 && spare) free(buffer), buffer_count--;
        else buffer->next = spare, spare = buffer;
        drop_lock(&lending);
    }
    take_lock(&lending);
    for (Buffer *each = lent; each; each = each->next) if (each->lent_ns < settled_ns) settled_ns = each->lent_ns;
    for (Buffer *each = full; each; each = each->next) if (each->lent_ns < settled_ns) settled_ns = each->lent_ns;
    drop_lock(&lending);
    size_t dropped = 0;
    if (applied) cupti.ActivityGetNumDroppedRecords(NULL, 0, &dropped);
    EACH_CHANNEL(channel) ADD(channel->lost, dropped), STORE(channel->settled_ns, settled_ns);
    return settled_ns;
}

// A plain flush closes the open buffers, and gives back those whose work has all ended. A forced one gives back all.
EXPORT int64_t gg_flush(int forced) {
    take_lock(&driving);
    if (applied) cupti.ActivityFlushAll(forced);
    int64_t settled_ns = ship_all();
    drop_lock(&driving);
    return settled_ns;
}

EXPORT int gg_has_backlog(void) { return !!LOAD(full); }
EXPORT void gg_free(void *copy) { free(copy); }

static void hear_resource(uint32_t id, const void *described) {
    Row row = {.kind = id == NODE_CREATED ? ROW_NODE : ROW_CLONE, .thread = thread_id(), .start_ns = now_ns(), .second = correlation};
    if (id == MODULE_PROFILED) {
        const Module *module = described;
        uint64_t key = mix(ROW_CUBIN, module->id);
        void *copy = is_defined(key) ? NULL : malloc(module->size);
        if (!copy) return;
        gg_define(BLOB_TEXT, key, "", 0);
        row.kind = ROW_CUBIN, row.first = (uintptr_t)memcpy(copy, module->cubin, row.second = module->size);
        put(ROWS, WANT_CUBINS, &row, sizeof row);
        return;
    }
    cupti.GetGraphNodeId(((const Graph *)described)->node, &row.id);
    if (id == NODE_CLONED) cupti.GetGraphNodeId(((const Graph *)described)->original_node, &row.first);
    else row.stack = own_stack();
    put(ROWS, WANT_NODES, &row, sizeof row);
}

// The driver's errors after which no work ends.
static int is_fault(int error) { return error == 700 || error == 710 || (error >= 714 && error <= 719); }

static void hear(void *unused, int domain, uint32_t id, const Call *call) {
    (void)unused;
    if (domain == RESOURCE) return hear_resource(id, ((void *const *)call)[2]);
    uint32_t all = LOAD(applied), flags = domain < RESOURCE && id < MOST_CALLS ? call_flags[domain][id] : 0;
    correlation = call->is_exit ? 0 : call->correlation;
    if (is_ours || (call->is_exit && !(flags & CALL_TIMED || all & WANT_ALL_CALLS || (domain == DRIVER && *call->result)))) return;
    Row row = {.kind = call->is_exit ? ROW_EXIT : ROW_ENTER, .thread = thread_id(), .id = call->correlation, .text = (uint64_t)domain << 32 | id};
    if (call->is_exit) row.end_ns = now_ns(), row.start_ns = *call->ours;
    if (!is_defined(row.text)) gg_define(BLOB_TEXT, row.text, call->function, strlen(call->function));
    if (all & WANT_STACKS) row.stack = own_stack();
    if (!call->is_exit) row.start_ns = *call->ours = now_ns(), row.first = flags & CALL_NAMES_KERNEL && call->symbol ? define_text_at((uintptr_t)call->symbol, 0) : 0;
    else if (domain == DRIVER && *call->result) row.second = UINT64_MAX, ADD(has_faulted, is_fault(*call->result));
    else if (flags & CALL_GIVES_HANDLE) row.first = *(uint64_t *)call->arguments[0], row.second = call->arguments[1];
    else if (flags & CALL_HAS_ARGUMENTS) row.first = call->arguments[0];
    put(ROWS, WANT_CALLS, &row, sizeof row);
}

static int traces_call(uint32_t want, int domain, uint32_t id) { return want & WANT_ALL_CALLS || (want & WANT_CALLS && call_flags[domain][id]); }

static int64_t wall_clock_ns(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

// Gives CUPTI's error, which is NOT_COMPATIBLE if another profiler traces kernels: CUPTI cannot trace them both ways at once.
static int move_in(void) {
    int error = cupti.ActivityEnable(SERIAL_KERNEL);
    if (error) return error;
    cupti.ActivityDisable(SERIAL_KERNEL);
    if (cupti.Subscribe(&subscriber, hear, NULL)) subscriber = NULL;
    // torch.profiler leaves behind a clock that counts processor cycles. Zeroing a buffer would hold up a launch.
    cupti.ActivityRegisterTimestampCallback(now_ns);
    cupti.ActivitySetAttribute(ZEROED_BUFFERS, &(size_t){1}, &(uint8_t){1});
    return cupti.ActivityRegisterCallbacks(lend, take_back);
}

// Leaves CUPTI as other profilers expect to find it. Buffers that one of them has taken stay allocated, as it may write.
static void move_out(void) {
    cupti.ActivityFlushAll(FORCED);
    if (subscriber) cupti.Unsubscribe(subscriber);
    cupti.ActivityRegisterTimestampCallback(wall_clock_ns);
    cupti.ActivitySetAttribute(ZEROED_BUFFERS, &(size_t){1}, &(uint8_t){0});
    take_lock(&lending), lent = NULL, drop_lock(&lending);
    ship_all();
}

static int switch_to(uint32_t want) {
    uint32_t was = applied;
    int error = want && !was ? move_in() : 0;
    if (error) return error;
    if (want & WANT_NODES) start_sampling();
    STORE(applied, want);
    EACH(kind, settings.kinds) if (was & kind->wanted && !(want & kind->wanted)) cupti.ActivityDisable(kind->kind);
    // Calls are heard first and until last, so that no work comes without its launch.
    if (subscriber) {
        for (int domain = DRIVER; domain <= RUNTIME; domain++) for (uint32_t id = 1; id < MOST_CALLS; id++)
            if (traces_call(want, domain, id) != traces_call(was, domain, id)) cupti.EnableCallback(traces_call(want, domain, id), subscriber, domain, id);
        cupti.EnableCallback(!!(want & WANT_NODES), subscriber, RESOURCE, NODE_CREATED), cupti.EnableCallback(!!(want & WANT_NODES), subscriber, RESOURCE, NODE_CLONED);
        cupti.EnableCallback(!!(want & WANT_CUBINS), subscriber, RESOURCE, MODULE_PROFILED);
    }
    uint32_t migrations[][4] = {{2, 1, 0, 1}, {2, 2, 0, 1}};  // on all devices, bytes to the device and from it
    if (want & ~was & WANT_MIGRATIONS) tell_fact("migrations", cupti.ActivityConfigureUnifiedMemoryCounter(migrations, 2) ? "no" : "yes");
    EACH(kind, settings.kinds) if (want & kind->wanted && !(was & kind->wanted)) {
        int refused = cupti.ActivityEnable(kind->kind);
        if (kind->kind != MIGRATION && !error) error = refused;
    }
    if (was && !want) move_out();
    return error;
}

static void tell_number(const char *name, int number) {
    char text[16];
    snprintf(text, sizeof text, "%d", number), tell_fact(name, text);
}

// The collector has no CUDA of its own, and would number the devices in another way.
static void tell_devices(void) {
    void *driver = open_library("libcuda.so.1", 1) ?: open_library("nvcuda.dll", 1);
    int (*count_of)(int *) = find_symbol(driver, "cuDeviceGetCount"), (*release_of)(int *) = find_symbol(driver, "cuDriverGetVersion"), count;
    int (*name_of)(char *, int, int) = find_symbol(driver, "cuDeviceGetName"), (*uuid_of)(char *, int) = find_symbol(driver, "cuDeviceGetUuid_v2");
    int (*memory_of)(size_t *, int) = find_symbol(driver, "cuDeviceTotalMem_v2");
    if (!driver || !uuid_of || count_of(&count)) return;
    for (int index = 0; index < count; index++) {
        struct { int index, release; size_t memory; char uuid[16], name[256]; } device = {.index = index};
        release_of(&device.release), memory_of(&device.memory, index), uuid_of(device.uuid, index), name_of(device.name, sizeof device.name, index);
        gg_define(BLOB_DEVICE, mix(BLOB_DEVICE, index), &device, sizeof device);
    }
}

static Channel *silent_collector(void) {
    EACH_CHANNEL(channel) if (channel->remote && now_ns() - (LOAD(channel->read_ns) ?: channel->opened_ns) > 2000000000) return channel;
    return NULL;
}

// Runs while there is a collector: follows its switch, and flushes so that little is lost if the process is killed.
static void *keep_flushing(void *unused) {
    int silences = 0;
    is_ours = 1;
    for (int64_t flushed_ns = now_ns();; sleep_us(5000)) {
        if (LOAD(ending_signal)) gg_finish(0, EXITING);
        int remote = 0, changed = 0;
        // Silence is counted in turns, since after Ctrl+Z the collector has been stopped for as long as we have.
        silences = silent_collector() ? silences + 1 : 0;
        EACH_CHANNEL(channel) if (channel->remote) {
            if (remote = 1, silences > 2000 && channel == silent_collector()) STORE(channel->abandoned, 1), gg_close(channel), changed = 1;
            changed |= LOAD(channel->wanted) != LOAD(channel->applied);
        }
        if (changed) gg_apply();
        take_lock(&driving);
        if (!remote || is_unusable) return STORE(is_flushing, 0), drop_lock(&driving), unused;
        int due = now_ns() - flushed_ns > settings.flush_ms * 1000000ll && applied && !(applied & WANT_ALONE);
        if (due && LOAD(lent)) cupti.ActivityFlushAll(0), flushed_ns = now_ns();
        if (LOAD(full) && !is_defined(mix(BLOB_DEVICE, 0))) tell_devices();
        ship_all();
        drop_lock(&driving);
    }
}

// Makes CUPTI trace what the readers want now. Gives CUPTI's error, or 0.
EXPORT int gg_apply(void) {
    take_lock(&driving);
    uint32_t own[COUNT(channels)];
    for (size_t at = 0; at < COUNT(channels); at++) for (Channel *channel = LOAD(channels[at]); channel; channel = NULL) own[at] = LOAD(channel->wanted);
    int usable = is_loaded && !is_unusable, error = usable ? switch_to(gg_wanted() & ~WANT_RANGES) : 0;
    if (error) tell_number("cupti_error", error);
    for (size_t at = 0; usable && at < COUNT(channels); at++) for (Channel *channel = LOAD(channels[at]); channel; channel = NULL) {
        STORE(channel->cupti_version, version), STORE(channel->subscribed, !!subscriber);
        if (channel->applied != own[at]) STORE(channel->applied_ns, now_ns()), STORE(channel->applied, own[at]);
        if (channel->remote && !is_flushing) STORE(is_flushing, 1), start_thread(keep_flushing), watch_process(1);
    }
    drop_lock(&driving);
    return error;
}

// Saves all finished work, after waiting up to `patience_ms` for the rest. Once exiting, we keep out of CUPTI as it is torn down.
EXPORT void gg_finish(int patience_ms, int stage) {
    int64_t asked_ns = now_ns();
    if (LOAD(is_flushing)) {
        while (gg_flush(0) < asked_ns && now_ns() - asked_ns < patience_ms * 1000000ll && !LOAD(ending_signal) && !LOAD(has_faulted) && !silent_collector()) sleep_us(1000);
        gg_flush(FORCED);
        take_lock(&driving);
        while (LOAD(full) && now_ns() - asked_ns < 2 * settings.patience_ms * 1000000ll && !silent_collector()) sleep_us(1000), ship_all();
        if (stage == EXITING) is_unusable = 1, STORE(applied, 0), STORE(is_flushing, 0);
        tell_devices();
        drop_lock(&driving);
    }
    EACH_CHANNEL(channel) STORE(channel->ended_ns, stage == GOING_ON ? 0 : now_ns());
#ifndef _WIN32
    if (LOAD(ending_signal)) kill(getpid(), ending_signal);
#endif
}

// Uses the CUPTI that the program has loaded, since two cannot work side by side, or else the first of `paths`, one on a line.
EXPORT int gg_load_cupti(const char *paths) {
    void *library = NULL;
    if (is_loaded) return !is_unusable;
    EACH(name, settings.cupti_names) if (!library && **name) library = open_library(*name, 1);
    char path[4096];
    for (int length; !library && paths && sscanf(paths, " %4095[^\n]%n", path, &length) == 1; paths += length) library = open_library(path, 0);
    if (!library) return 0;
    FUNCTIONS(FIND)
    cupti.GetVersion(&version);
    const char *name;
    for (uint32_t id = 1; id < MOST_CALLS; id++) if (!cupti.GetCallbackName(DRIVER, id, &name) && name)
        EACH(rule, settings.calls) if (*rule->part && strstr(name, rule->part)) { call_flags[DRIVER][id] = rule->flags; break; }
    return is_loaded = 1;
}

// The driver calls this as it starts, since CUDA_INJECTION64_PATH names the probe.
EXPORT int InitializeInjection(void) {
    join_run();
    if (!settings.version) return 1;
    if (gg_load_cupti(getenv("GPUGAUGE_CUPTI"))) gg_apply();
    else tell_fact("cupti_error", "absent");
    return 1;
}

// CUDA does not survive a fork once it has started.
void forget_cupti(void) { driving = lending = (Lock)UNLOCKED, is_unusable = is_loaded, is_flushing = applied = 0, lent = full = NULL; }
