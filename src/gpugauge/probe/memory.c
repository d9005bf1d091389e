// PyTorch's caching allocator calls this file under its own lock, where Python may not run. See allocator.py.
#include "probe.h"

EXPORT void gg_put_memory(uint32_t kind, uint64_t device, uint64_t address, int64_t size, uint64_t first,
                          uint64_t second) {
    Row row = {.kind = kind, .thread = thread_id(), .id = address, .text = device, .first = first, .second = second};
    row.stack = size > 0 ? own_stack() : 0;
    row.start_ns = now_ns();
    row.end_ns = size;
    put(RING_ROWS, 0, &row, sizeof row);
}

// Stands in for c10::reportMemoryUsageToProfiler, and calls it. The size of a block that is freed is negative.
EXPORT void (*gg_pytorchs_report)(uint64_t, int64_t, uint64_t, uint64_t, uint64_t);
EXPORT void gg_report_block(uint64_t address, int64_t size, uint64_t used, uint64_t reserved, uint64_t device) {
    gg_put_memory(ROW_BLOCK, device >> 8 & 0xFF, address, size, used, reserved);  // the low byte is its type
    gg_pytorchs_report(address, size, used, reserved, device);
}
