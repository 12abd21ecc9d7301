cmake_minimum_required(VERSION 3.21)
project(kancil LANGUAGES C CXX)

option(KANCIL_WERROR "Treat compiler warnings as errors" OFF)
option(KANCIL_SANITIZE "Build with ASan and UBSan, for tools/sanitize" OFF)
set(KANCIL_ONEDNN_ROOT "" CACHE PATH
    "Prefix of an OpenMP build of oneDNN 3.2 or later, to link instead of the bundled one")

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  message(FATAL_ERROR "Kancil runs on x86-64 Linux only")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimization could move one instruction set's code into another's functions.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
include(cmake/onednn.cmake)

add_compile_options(-Wall -Wextra -fno-math-errno $<$<BOOL:${KANCIL_WERROR}>:-Werror>)
if(KANCIL_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -O1 -g1 -D_GLIBCXX_ASSERTIONS)
  add_link_options(${sanitizers})
endif()
include_directories(cpp)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS cpp/core/*.cpp cpp/kernels/*.cpp cpp/runtime/*.cpp)
file(GLOB bindings CONFIGURE_DEPENDS cpp/bindings/*.cpp)
pybind11_add_module(_core ${sources} ${bindings})
target_link_libraries(_core PRIVATE DNNL::dnnl OpenMP::OpenMP_CXX)
target_precompile_headers(_core PRIVATE <algorithm> <atomic> <cmath> <functional> <map> <memory>
                          <numeric> <optional> <sstream> <variant> <oneapi/dnnl/dnnl.hpp>)
# Most of a binding's compile time goes to pybind11 itself, so they are compiled as one source.
set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${bindings} PROPERTIES UNITY_GROUP bindings)

file(GLOB loops CONFIGURE_DEPENDS cpp/simd/*.cpp)
set(baseline_flags "")
set(avx2_flags -mavx2 -mfma)
set(avx512_flags -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16)
foreach(isa baseline avx2 avx512)
  add_library(simd_${isa} OBJECT ${loops})
  target_compile_options(simd_${isa} PRIVATE ${${isa}_flags} -ffp-contract=fast
                         -fno-strict-aliasing)
  target_compile_definitions(simd_${isa} PRIVATE KANCIL_ISA=${isa})
  target_link_libraries(_core PRIVATE simd_${isa})
endforeach()

install(TARGETS _core LIBRARY DESTINATION kancil)
kancil_install_onednn(_core kancil)
