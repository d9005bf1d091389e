// Channels: shared memory with three rings, which this process writes and one reader empties.
#include "probe.h"

#include <errno.h>

enum { HEADER_BYTES = 65536 };  // whole pages on every machine

EXPORT const uint32_t gg_version = VERSION;
Settings settings;
static Header *channels[CHANNELS];
// A ring's lock is held to write to that ring of any channel. All three are held to close a channel.
static Lock ring_locks[RINGS] = {UNLOCKED, UNLOCKED, UNLOCKED};
static Lock opening = UNLOCKED;  // held to take a slot in `channels`
static Lock joining = UNLOCKED;  // held to open the channel of `gpugauge run`, which is tried once
static int has_joined;
// Keys whose blobs the readers have. Two keys may share a place, and then a blob is sent again.
static uint64_t defined[1 << 16];
static char description[8192];

// A free slot gives a channel that wants nothing.
Header *channel_at(int slot) {
    static Header nobody;
    return LOAD(channels[slot]) ?: &nobody;
}

// What the readers want between them. One that wants to be alone decides by itself.
EXPORT uint32_t gg_wanted(void) {
    uint32_t all = 0;
    for (int slot = 0; slot < CHANNELS; slot++) {
        uint32_t own = LOAD(channel_at(slot)->wanted);
        if (own & WANT_ALONE) return own;
        all |= own;
    }
    return all;
}

// Without a `need`, it is for any reader that is listening. A collector always is, even while paused.
static int hears(Header *channel, int ring, uint32_t need, uint32_t all_wanted) {
    uint32_t own = LOAD(channel->wanted);
    if (all_wanted & ~own & WANT_ALONE && ring != RING_BLOBS && need != WANT_RANGES) return 0;
    return need ? own & need : own || channel->remote;
}

static int has_room(RingState *ring, size_t size) {
    return ring->head + size - LOAD(ring->tail) <= ring->size;
}

// Copies into a ring or out of it, at a position that counts on past its end.
static void copy_around(Header *channel, RingState *ring, uint64_t at, char *data, size_t size, int in) {
    for (size_t part; size; size -= part, data += part, at += part) {
        at &= ring->size - 1;
        char *memory = (char *)channel + ring->offset + at;
        part = size < ring->size - at ? size : ring->size - at;
        memcpy(in ? memory : data, in ? data : memory, part);
    }
}

// Gives 0 if a reader had no room. Records can wait, so they go to all readers or to none. Anything else is
// dropped for that reader, and counted.
static int put_parts(int which, uint32_t need, void *head, size_t head_size, const void *data, size_t size) {
    Header *readers[CHANNELS];
    int count = 0, all_fit = 1;
    take_lock(&ring_locks[which]);
    uint32_t all_wanted = gg_wanted();
    for (int slot = 0; slot < CHANNELS; slot++) {
        Header *channel = channel_at(slot);
        if (!hears(channel, which, need, all_wanted)) continue;
        if (has_room(&channel->rings[which], head_size + size)) {
            readers[count++] = channel;
        } else {
            ADD(channel->rings[which].dropped, 1);
            all_fit = 0;
        }
    }
    while (count-- && (all_fit || which != RING_RECORDS)) {
        RingState *ring = &readers[count]->rings[which];
        copy_around(readers[count], ring, ring->head, head, head_size, 1);
        copy_around(readers[count], ring, ring->head + head_size, (char *)data, size, 1);
        STORE(ring->head, ring->head + head_size + size);
        __builtin_prefetch((char *)readers[count] + ring->offset + (ring->head & (ring->size - 1)), 1);
    }
    drop_lock(&ring_locks[which]);
    return all_fit;
}

int put(int ring, uint32_t need, const void *data, size_t size) {
    return put_parts(ring, need, NULL, 0, data, size);
}

// The reader's side: moves `size` bytes out of a ring or, without `to`, says how many wait.
EXPORT size_t gg_read(Header *channel, int which, char *to, size_t size) {
    RingState *ring = &channel->rings[which];
    if (!to) return LOAD(ring->head) - ring->tail;
    copy_around(channel, ring, ring->tail, to, size, 0);
    STORE(ring->tail, ring->tail + size);
    if (!channel->remote) {  // its rings are large, and starting over leaves most of their pages untouched
        take_lock(&ring_locks[which]);
        if (ring->head == ring->tail) ring->head = ring->tail = 0;
        drop_lock(&ring_locks[which]);
    }
    return size;
}

int is_defined(uint64_t key) { return LOAD(defined[mix(0, key) % COUNT(defined)]) == key; }

// For when a reader begins to listen.
EXPORT void gg_forget_keys(void) {
    EACH(key, defined) if (LOAD(*key)) STORE(*key, 0);
}

// Tells the readers what a key stands for, unless they know. A blob with the key 0 is always sent.
EXPORT void gg_define(uint32_t kind, uint64_t key, const void *bytes, size_t size) {
    struct { uint32_t kind, size; uint64_t key; } head = {kind, size, key};
    if (key && is_defined(key)) return;
    if (put_parts(RING_BLOBS, 0, &head, sizeof head, bytes, size))
        STORE(defined[mix(0, key) % COUNT(defined)], key);
}

uint64_t define_bytes(const void *bytes, size_t size) {
    uint64_t key = mix(1, size);
    for (size_t at = 0; at < size; at += 8) {
        uint64_t word = 0;
        memcpy(&word, (const char *)bytes + at, size - at < 8 ? size - at : 8);
        key = mix(key, word);
    }
    gg_define(BLOB_TEXT, key, bytes, size);
    return key;
}

// The key of a C string at an address that may be wrong, or 0. Unless it is `by_content`, the key is the
// address, which is quicker but may come to hold another string.
uint64_t define_text_at(uintptr_t address, int by_content) {
    if (!by_content && is_defined(address)) return address;
    char text[8 * PAGE];
    size_t size = 0, part = PAGE - address % PAGE;  // the page after its end may not exist
    while (size + part <= sizeof text && copy_safely(text + size, address + size, part)) {
        size_t length = strnlen(text + size, part);
        size += length;
        if (length < part) break;
        part = PAGE;
    }
    if (!size) return 0;
    if (by_content) return define_bytes(text, size);
    gg_define(BLOB_TEXT, address, text, size);
    return address;
}

void tell_fact(const char *name, const char *value) {
    char fact[sizeof description + 64];
    if (!value) return;
    snprintf(fact, sizeof fact, "%s=%s", name, value);
    gg_define(BLOB_FACT, 0, fact, strlen(fact));
}

// What only the program's Python knows. It is kept for channels that open later, and opens none.
EXPORT void gg_describe(const char *text) {
    snprintf(description, sizeof description, "%s", text);
    tell_fact("python", description);
}

// Writes an end of a range or of a frame, and gives its time.
EXPORT int64_t gg_mark(uint32_t kind, uint64_t id, const char *text, uint64_t first) {
    join_run();
    Row row = {.kind = kind, .thread = thread_id(), .start_ns = now_ns(), .id = id, .first = first};
    if (gg_wanted() & WANT_RANGES) {
        row.text = text ? define_bytes(text, strlen(text)) : 0;
        put(RING_ROWS, WANT_RANGES, &row, sizeof row);
    }
    return row.start_ns;
}

// Opens a channel to the collector that listens in `folder` or, without one, to a reader in this process.
EXPORT Header *gg_open(const char *folder, const Settings *given) {
    if (given->version != VERSION) return NULL;
    Header header = {.version = VERSION, .wanted = given->wanted, .remote = !!folder, .opened_ns = now_ns()};
    size_t size = HEADER_BYTES;
    for (int ring = 0; ring < RINGS; ring++) {
        header.rings[ring] = (RingState){.offset = size, .size = given->ring_bytes[ring]};
        size += given->ring_bytes[ring];
    }
    take_lock(&opening);
    if (!settings.version) settings = *given;
    int slot = 0;
    while (slot < CHANNELS && LOAD(channels[slot])) slot++;
    Header *channel = slot < CHANNELS ? share_memory(folder, &header, size) : NULL;
    if (channel) STORE(channels[slot], channel);
    drop_lock(&opening);
    if (!channel) return NULL;
    watch_process(channel->remote);
    gg_forget_keys();
    EACH(name, settings.variables) if (**name) tell_fact(*name, getenv(*name));
#ifdef __linux__
    tell_fact("program", program_invocation_short_name);
#endif
    if (*description) tell_fact("python", description);
    return channel;
}

// Other threads read headers without a lock, so the header stays mapped.
EXPORT void gg_close(Header *channel) {
    EACH(lock, ring_locks) take_lock(lock);
    for (int slot = 0; slot < CHANNELS; slot++) {
        if (channel_at(slot) != channel) continue;
        STORE(channels[slot], NULL);
        RingState *last = &channel->rings[RINGS - 1];
        unshare_memory((char *)channel + HEADER_BYTES, last->offset + last->size - HEADER_BYTES);
    }
    EACH(lock, ring_locks) drop_lock(lock);
}

// Under `gpugauge run`, a process opens its channel when it first has something to say.
void join_run(void) {
    if (LOAD(has_joined)) return;
    take_lock(&joining);
    char path[4096], *folder = getenv("GPUGAUGE_COLLECTOR");
    if (folder && !has_joined) {
        Settings given;
        snprintf(path, sizeof path, "%s/settings", folder);
        FILE *file = fopen(path, "rb");
        if (file && fread(&given, sizeof given, 1, file)) gg_open(folder, &given);
        if (file) fclose(file);
    }
    STORE(has_joined, 1);
    drop_lock(&joining);
}

// In a forked child, where a lock may be held by a thread that does not exist there.
void forget_parent(void) {
    opening = joining = (Lock)UNLOCKED;
    EACH(lock, ring_locks) *lock = (Lock)UNLOCKED;
    EACH(channel, channels) if (*channel) gg_close(*channel);
    has_joined = 0;
}
