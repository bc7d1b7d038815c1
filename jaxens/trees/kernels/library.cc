// What library.py asks before it lets XLA near a handler.
#include "export.h"
#include "xla/ffi/api/c_api.h"

extern "C" {

JAXENS_EXPORT int jaxens_ffi_major() { return XLA_FFI_API_MAJOR; }

JAXENS_EXPORT int jaxens_ffi_minor() { return XLA_FFI_API_MINOR; }

// The build defines it, as source_digest in library.py does.
JAXENS_EXPORT const char* jaxens_source_digest() { return JAXENS_SOURCE_DIGEST; }
}
