# What pip builds, through scikit-build-core. In a checkout, `make kernels` is quicker.
cmake_minimum_required(VERSION 3.18...4.0)
project(jaxens LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE)
file(TO_CMAKE_PATH "${jaxlib}/include" xla_headers)
if(NOT EXISTS "${xla_headers}/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "The kernels need jaxlib's headers, and ${Python_EXECUTABLE} has none")
endif()

set(kernels jaxens/trees/kernels)
file(GLOB sources CONFIGURE_DEPENDS ${kernels}/*.cc ${kernels}/*.h)
list(FILTER sources EXCLUDE REGEX "/\\.[^/]*$")
list(SORT sources)
add_library(jaxens_kernels MODULE ${sources})
target_include_directories(jaxens_kernels SYSTEM PRIVATE "${xla_headers}")
target_link_libraries(jaxens_kernels PRIVATE Threads::Threads)
set_target_properties(jaxens_kernels PROPERTIES
  PREFIX ""
  CXX_STANDARD 17
  CXX_STANDARD_REQUIRED ON
  CXX_EXTENSIONS OFF
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON)

# The Makefile has the same. With no fused multiply-adds, every instruction set rounds alike.
if(MSVC)
  target_compile_options(jaxens_kernels PRIVATE /O2 /fp:precise /fp:except- /permissive- /utf-8 /bigobj)
  target_compile_definitions(jaxens_kernels PRIVATE NOMINMAX)
else()
  target_compile_options(jaxens_kernels PRIVATE -O3 -ffp-contract=off -fno-math-errno -fno-trapping-math)
endif()

# As source_digest in library.py, which holds an editable install to its sources.
set(digests "")
foreach(source IN LISTS sources)
  file(SHA256 "${source}" digest)
  string(APPEND digests ${digest})
endforeach()
string(SHA256 digest "${digests}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
set_source_files_properties(${kernels}/library.cc PROPERTIES COMPILE_DEFINITIONS JAXENS_SOURCE_DIGEST="${digest}")

install(TARGETS jaxens_kernels LIBRARY DESTINATION ${kernels})
