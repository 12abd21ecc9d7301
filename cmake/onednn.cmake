# Finds oneDNN and refuses the builds that Kancil cannot use.

if(KANCIL_ONEDNN_ROOT)
  set(onednn_root "${KANCIL_ONEDNN_ROOT}")
else()
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "
from importlib.metadata import files
header = next(f for f in files('onednn-devel-cpu-gomp') if f.name == 'dnnl_version.h')
print(header.locate().resolve().parents[3 if header.parent.name == 'dnnl' else 1], end='')"
    OUTPUT_VARIABLE onednn_root
    COMMAND_ERROR_IS_FATAL ANY)
endif()

set(onednn_headers "${onednn_root}/include/oneapi/dnnl")
if(NOT EXISTS "${onednn_headers}/dnnl_version.h")
  message(FATAL_ERROR "No oneDNN under ${onednn_root}: ${onednn_headers} has no dnnl_version.h")
endif()
file(READ "${onednn_headers}/dnnl_version.h" header)
string(REGEX MATCH "VERSION_MAJOR +([0-9]+).*VERSION_MINOR +([0-9]+)" _ "${header}")
if("${CMAKE_MATCH_1}.${CMAKE_MATCH_2}" VERSION_LESS 3.2)
  message(FATAL_ERROR "oneDNN ${CMAKE_MATCH_1}.${CMAKE_MATCH_2} under ${onednn_root} has an older "
                      "API: Kancil needs 3.2 or later")
endif()
file(READ "${onednn_headers}/dnnl_config.h" header)
if(NOT header MATCHES "#define DNNL_CPU_RUNTIME DNNL_RUNTIME_OMP")
  message(FATAL_ERROR "oneDNN under ${onednn_root} is not an OpenMP build. Kancil's own loops "
                      "share OpenMP's threads with it, so SYCL and TBB builds cannot be used")
endif()

find_library(onednn_library NAMES libdnnl.so.3 PATHS "${onednn_root}"
             PATH_SUFFIXES lib lib64 "lib/${CMAKE_LIBRARY_ARCHITECTURE}"
             NO_DEFAULT_PATH NO_CACHE REQUIRED)
if(KANCIL_ONEDNN_ROOT AND NOT KANCIL_PORTABLE)
  cmake_path(GET onednn_library PARENT_PATH onednn_location)
else()
  set(onednn_location "$ORIGIN")
endif()

# Asked for by its bare name, the loader would hand over any libdnnl.so.3 that the process has. So
# the module links to an empty stand-in, whose name is the path of the real library.
set(onednn_path "${onednn_location}/libdnnl.so.3")
if(KANCIL_PORTABLE)  # auditwheel follows no paths, so that copy has a name of its own instead
  set(onednn_path libkancil_dnnl.so.3)
endif()
set(onednn_stand_in "${CMAKE_BINARY_DIR}/libdnnl_by_path.so")
execute_process(COMMAND "${CMAKE_C_COMPILER}" -shared -nostdlib -Xlinker "-soname=${onednn_path}"
                        -x c /dev/null -o "${onednn_stand_in}" COMMAND_ERROR_IS_FATAL ANY)
add_library(DNNL::dnnl INTERFACE IMPORTED)
target_include_directories(DNNL::dnnl INTERFACE "${onednn_root}/include" "${CMAKE_BINARY_DIR}")
target_link_libraries(DNNL::dnnl INTERFACE -Wl,--push-state,--no-as-needed "${onednn_stand_in}"
                      -Wl,--pop-state ${CMAKE_DL_LIBS})
file(CONFIGURE OUTPUT onednn_path.h CONTENT "#define KANCIL_ONEDNN \"@onednn_path@\"\n" @ONLY)

# The default library is copied beside the module; one that the user chose stays where it is.
function(kancil_install_onednn target folder)
  if(NOT KANCIL_ONEDNN_ROOT)
    file(REAL_PATH "${onednn_library}" library)
    install(PROGRAMS "${library}" DESTINATION ${folder} RENAME libdnnl.so.3)
    install(FILES "${onednn_root}/share/doc/onednn/LICENSE"
            "${onednn_root}/share/doc/onednn/THIRD-PARTY-PROGRAMS"
            DESTINATION ${folder}/licenses/onednn)
  endif()
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "${onednn_location}")
  # Unlike the newer RUNPATH, an RPATH outranks LD_LIBRARY_PATH for the runtimes beside oneDNN.
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
endfunction()
