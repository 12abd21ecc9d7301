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
add_library(DNNL::dnnl SHARED IMPORTED)
set_target_properties(DNNL::dnnl PROPERTIES IMPORTED_LOCATION "${onednn_library}"
                      INTERFACE_INCLUDE_DIRECTORIES "${onednn_root}/include")

# The default library is copied beside the module; one that the user chose stays where it is.
function(kancil_install_onednn target folder)
  if(KANCIL_ONEDNN_ROOT)
    cmake_path(GET onednn_library PARENT_PATH location)
  else()
    set(location "$ORIGIN")
    file(REAL_PATH "${onednn_library}" library)
    install(PROGRAMS "${library}" DESTINATION ${folder} RENAME libdnnl.so.3)
    install(FILES "${onednn_root}/share/doc/onednn/LICENSE"
            "${onednn_root}/share/doc/onednn/THIRD-PARTY-PROGRAMS"
            DESTINATION ${folder}/licenses/onednn)
  endif()
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "${location}")
  # Unlike the newer RUNPATH, an RPATH outranks another libdnnl.so.3 in LD_LIBRARY_PATH.
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
endfunction()
