// NVTX ranges. Each library that uses NVTX loads the probe at its first call, since NVTX_INJECTION64_PATH names it.
#include "probe.h"

typedef struct { uint16_t version, size; uint32_t unused[7]; int32_t message_type; const void *message; } Attributes;
enum { ASCII = 1, WIDE = 2, REGISTERED = 3, CORE = 1, CORE2 = 5, CALLBACKS = 1 };

static uint64_t last_id;
static __thread uint64_t pushed[256];
static __thread int depth;

static uint64_t start_narrow(const char *text) {
    uint64_t id = ADD(last_id, 1);
    return gg_mark(ROW_BEGIN, id, text, 0), id;
}

static uint64_t start_wide(const wchar_t *wide) {
    char text[256] = "";
    for (size_t at = 0; wide && wide[at] && at < sizeof text - 1; at++) text[at] = wide[at] < 128 ? wide[at] : '?';
    return start_narrow(text);
}

static uint64_t start(const Attributes *given) {
    int type = given && given->size >= sizeof *given ? given->message_type : 0;
    return type == WIDE ? start_wide(given->message) : start_narrow(type == ASCII || type == REGISTERED ? given->message : NULL);
}

static void end(uint64_t id) { gg_mark(ROW_END, id, NULL, 0); }
static int push_id(uint64_t id) { return pushed[depth % COUNT(pushed)] = id, depth++; }
static int push(const Attributes *given) { return push_id(start(given)); }
static int push_narrow(const char *text) { return push_id(start_narrow(text)); }
static int push_wide(const wchar_t *text) { return push_id(start_wide(text)); }
static int pop(void) { return depth ? end(pushed[--depth % COUNT(pushed)]), depth : -1; }
static uint64_t start_in(void *domain, const Attributes *given) { return (void)domain, start(given); }
static void end_in(void *domain, uint64_t id) { (void)domain, end(id); }
static int push_in(void *domain, const Attributes *given) { return (void)domain, push(given); }
static void *register_text(void *domain, const char *text) { return (void)domain, strdup(text); }
static void *create_domain(void) { return &last_id; }

EXPORT int InitializeInjectionNvtx2(const void *(*export_table)(uint32_t)) {
    static const struct { int module; unsigned place; void *function; } ours[] = {
        {CORE, 4, start}, {CORE, 5, start_narrow}, {CORE, 6, start_wide}, {CORE, 7, end}, {CORE, 8, push},
        {CORE, 9, push_narrow}, {CORE, 10, push_wide}, {CORE, 11, pop}, {CORE2, 2, start_in}, {CORE2, 3, end_in},
        {CORE2, 4, push_in}, {CORE2, 5, pop}, {CORE2, 10, register_text}, {CORE2, 12, create_domain}, {CORE2, 13, create_domain}};
    const struct { size_t size; int (*functions_of)(int, void ****, unsigned *); } *callbacks = export_table(CALLBACKS);
    void ***table;
    unsigned size;
    EACH(each, ours) if (callbacks && callbacks->functions_of(each->module, &table, &size) && each->place <= size && table[each->place]) *table[each->place] = each->function;
    return 1;
}
