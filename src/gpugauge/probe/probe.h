// What the probe's files share.
#pragma once

// Nothing else is visible outside the library.
#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif
