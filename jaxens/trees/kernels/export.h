// The library hides every symbol that is not marked JAXENS_EXPORT.
#pragma once

#ifdef _WIN32
#define JAXENS_EXPORT __declspec(dllexport)
#else
#define JAXENS_EXPORT __attribute__((visibility("default")))
#endif
