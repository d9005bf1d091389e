// Two libraries, as in PyTorch: with PROFILER the one that takes reports, and else the one that makes them.
#ifndef REPORT
#define REPORT _ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE
#endif
typedef struct { char type, index; } Device;
void REPORT(long address, long size, long used, long reserved, Device device);

#ifdef PROFILER
int reports;
void REPORT(long address, long size, long used, long reserved, Device device) { reports += device.type; }
#else
void report(long address, long size, long used) { REPORT(address, size, used, used, (Device){1, 0}); }
#endif
