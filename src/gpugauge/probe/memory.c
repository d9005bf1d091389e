// PyTorch's caching allocator calls this file under its own lock, where Python may not run. See allocator.py.
#include "probe.h"

EXPORT void gg_put_memory(uint32_t kind, uint64_t device, uint64_t address, int64_t size, uint64_t first,
                          uint64_t second) {
    Row row = {.kind = kind, .device = device, .id = address, .first = first, .second = second};
    row.end_ns = size;
    row.stack = size > 0 ? own_stack() : 0;
    put_row(ANYONE, row);
}

// Stands in for c10::reportMemoryUsageToProfiler, and calls it. A block that is freed has a negative size.
EXPORT void (*gg_pytorchs_report)(uint64_t, int64_t, uint64_t, uint64_t, uint64_t);
EXPORT void gg_report_block(uint64_t address, int64_t size, uint64_t used, uint64_t held, uint64_t place) {
    gg_put_memory(ROW_BLOCK, place >> 8 & 0xFF, address, size, used, held);  // a type, and then a device
    gg_pytorchs_report(address, size, used, held, place);
}
