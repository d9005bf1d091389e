// The probe's side of CUPTI.
#include "probe.h"

// Raised whenever the probe's functions or the layout of its shared memory change.
EXPORT const int gg_version = 1;
