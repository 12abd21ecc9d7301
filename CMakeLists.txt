cmake_minimum_required(VERSION 3.21)
project(kancil LANGUAGES C CXX)

option(KANCIL_WERROR "Treat compiler warnings as errors" OFF)
option(KANCIL_SANITIZE "Build with ASan and UBSan, for tools/sanitize" OFF)
option(KANCIL_PORTABLE "Bundle the libraries of KANCIL_ONEDNN_ROOT, for tools/wheel" OFF)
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

add_subdirectory(cpp)

file(GLOB bindings CONFIGURE_DEPENDS cpp/bindings/*.cpp)
pybind11_add_module(_core ${bindings})
# Of an inline function's copies the linker keeps the first, which must run on any CPU.
target_link_libraries(_core PRIVATE runtime simd_baseline simd_avx2 simd_avx512)
# Most of a binding's compile time goes to pybind11 itself, so they are compiled as one source.
set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

install(TARGETS _core LIBRARY DESTINATION kancil)
kancil_install_onednn(_core kancil)
file(GLOB pybind11_license "${pybind11_INCLUDE_DIR}/../../pybind11-*.dist-info/licenses/LICENSE")
install(FILES ${pybind11_license} DESTINATION kancil/licenses/pybind11)
if(KANCIL_PORTABLE)
  include(cmake/portable.cmake)
endif()
