// Channels: shared memory with three rings, which this process writes and one reader empties.
#include "probe.h"
#include <errno.h>

EXPORT const uint32_t gg_version = VERSION;
Settings settings;
Channel *channels[4];
Lock ring_locks[RINGS] = {UNLOCKED, UNLOCKED, UNLOCKED};
int ending_signal;
static Lock opening = UNLOCKED;
static int has_joined;
// Keys whose blobs the readers have. Two keys may share a place, and then a blob is sent twice.
static uint64_t defined[1 << 16];
static char description[8192];

// What the readers want between them. One that wants to be alone decides by itself.
EXPORT uint32_t gg_wanted(void) {
    uint32_t all = 0;
    EACH_CHANNEL(channel) {
        uint32_t own = LOAD(channel->wanted);
        if (own & WANT_ALONE) return own;
        all |= own;
    }
    return all;
}

static int hears(Channel *channel, int ring, uint32_t need, uint32_t alone) {
    uint32_t own = LOAD(channel->wanted);
    return (need ? own & need : own || channel->remote) && (!alone || own & WANT_ALONE || ring == BLOBS || need == WANT_RANGES);
}

static int has_room(Ring *ring, size_t size) { return ring->head + size - LOAD(ring->tail) <= ring->size; }

static void append(Channel *channel, Ring *ring, uint64_t position, const void *data, size_t size) {
    char *memory = (char *)channel + ring->offset;
    size_t at = position & (ring->size - 1), first = size < ring->size - at ? size : ring->size - at;
    memcpy(memory + at, data, first), memcpy(memory, (const char *)data + first, size - first);
}

// Gives 0 if a reader had no room. Records can wait, so they go to all readers or to none. Anything else is dropped there.
static int put_parts(int which, uint32_t need, const void *head, size_t head_size, const void *data, size_t size) {
    int fits = 1;
    take_lock(&ring_locks[which]);
    uint32_t alone = gg_wanted() & WANT_ALONE;
    if (which == RECORDS) EACH_CHANNEL(channel) fits &= !hears(channel, which, need, alone) || has_room(&channel->rings[which], size);
    if (fits) EACH_CHANNEL(channel) {
        Ring *ring = &channel->rings[which];
        if (!hears(channel, which, need, alone)) continue;
        if (!has_room(ring, head_size + size)) { fits = 0, ADD(ring->dropped, 1); continue; }
        if (head_size) append(channel, ring, ring->head, head, head_size);
        append(channel, ring, ring->head + head_size, data, size);
        STORE(ring->head, ring->head + head_size + size);
    }
    drop_lock(&ring_locks[which]);
    return fits;
}

int put(int ring, uint32_t need, const void *data, size_t size) { return put_parts(ring, need, NULL, 0, data, size); }

int is_defined(uint64_t key) { return LOAD(defined[mix(0, key) % COUNT(defined)]) == key; }

// Tells the readers what a key stands for, unless they know. A blob with the key 0 is always sent.
EXPORT void gg_define(uint32_t kind, uint64_t key, const void *bytes, size_t size) {
    struct { uint32_t kind, size; uint64_t key; } head = {kind, size, key};
    if ((!key || !is_defined(key)) && put_parts(BLOBS, 0, &head, sizeof head, bytes, size))
        STORE(defined[mix(0, key) % COUNT(defined)], key);
}

uint64_t define_bytes(const void *bytes, size_t size) {
    uint64_t key = mix(1, size), word;
    for (size_t at = 0; at < size; at += 8) word = 0, memcpy(&word, (const char *)bytes + at, size - at < 8 ? size - at : 8), key = mix(key, word);
    gg_define(BLOB_TEXT, key, bytes, size);
    return key;
}

void tell_fact(const char *name, const char *value) {
    char fact[sizeof description + 64];
    if (value) snprintf(fact, sizeof fact, "%s=%s", name, value), gg_define(BLOB_FACT, 0, fact, strlen(fact));
}

// What only the program's Python knows. It is kept for channels that open later, and opens none.
EXPORT void gg_describe(const char *text) { snprintf(description, sizeof description, "%s", text), tell_fact("python", description); }

// Writes an end of a range or a frame, and gives its time.
EXPORT int64_t gg_mark(uint32_t kind, uint64_t id, const char *text, uint64_t first) {
    join_run();
    Row row = {kind, thread_id(), now_ns(), 0, id, 0, 0, first, 0};
    if (gg_wanted() & WANT_RANGES) row.text = text ? define_bytes(text, strlen(text)) : 0, put(ROWS, WANT_RANGES, &row, sizeof row);
    return row.start_ns;
}

// For a reader that begins to listen.
EXPORT void gg_forget_keys(void) { EACH(key, defined) if (LOAD(*key)) STORE(*key, 0); }

// Opens a channel to the collector that listens in `folder` or, without one, for a reader in this process.
EXPORT Channel *gg_open(const char *folder, const Settings *given) {
    Channel header = {.version = VERSION, .wanted = given->wanted, .remote = !!folder, .opened_ns = now_ns()}, *channel = NULL;
    size_t size = 65536;  // the header has whole pages to itself
    for (int ring = 0; ring < RINGS; ring++) header.rings[ring].offset = size, size += header.rings[ring].size = given->ring_bytes[ring];
    take_lock(&opening);
    if (!settings.version) settings = *given;
    EACH(slot, channels) if (!*slot && given->version == VERSION) {
        if ((channel = share_memory(folder, &header, sizeof header, size))) STORE(*slot, channel), watch_process(!!folder);
        break;
    }
    gg_forget_keys();
    drop_lock(&opening);
    EACH(name, settings.variables) if (**name) tell_fact(*name, getenv(*name));
#ifdef __linux__
    tell_fact("program", program_invocation_short_name);
#endif
    if (*description) tell_fact("python", description);
    return channel;
}

// Other threads may still be reading the header, so it stays mapped.
EXPORT void gg_close(Channel *channel) {
    EACH(lock, ring_locks) take_lock(lock);
    EACH(slot, channels) if (*slot == channel) STORE(*slot, NULL), unshare_memory((char *)channel + 65536, channel->rings[BLOBS].offset + channel->rings[BLOBS].size - 65536);
    EACH(lock, ring_locks) drop_lock(lock);
}

// Under `gpugauge run`, a process opens its channel when it first has something to say.
void join_run(void) {
    static Lock joining = UNLOCKED;
    if (LOAD(has_joined) > 0) return;
    if (has_joined < 0) joining = (Lock)UNLOCKED, has_joined = 0;
    take_lock(&joining);
    char path[4096], *folder = getenv("GPUGAUGE_COLLECTOR");
    Settings given;
    FILE *file = folder && !has_joined ? (snprintf(path, sizeof path, "%s/settings", folder), fopen(path, "rb")) : NULL;
    if (file && fread(&given, sizeof given, 1, file)) gg_open(folder, &given);
    if (file) fclose(file);
    STORE(has_joined, 1);
    drop_lock(&joining);
}

void forget_parent(void) {
    EACH(lock, ring_locks) *lock = (Lock)UNLOCKED;
    EACH_CHANNEL(channel) gg_close(channel);
    opening = (Lock)UNLOCKED, has_joined = -1, ending_signal = 0;
}

// The reader's side: moves `size` bytes out of a ring, or with no `to` says how many wait.
EXPORT size_t gg_read(Channel *channel, int which, char *to, size_t size) {
    Ring *ring = &channel->rings[which];
    if (!to) return LOAD(ring->head) - ring->tail;
    size_t at = ring->tail & (ring->size - 1), first = size < ring->size - at ? size : ring->size - at;
    memcpy(to, (char *)channel + ring->offset + at, first), memcpy(to + first, (char *)channel + ring->offset, size - first);
    STORE(ring->tail, ring->tail + size);
    // A reader in this process has large rings. Starting over keeps most of their pages untouched.
    if (!channel->remote) {
        take_lock(&ring_locks[which]);
        if (ring->head == ring->tail) ring->head = ring->tail = 0;
        drop_lock(&ring_locks[which]);
    }
    return size;
}
