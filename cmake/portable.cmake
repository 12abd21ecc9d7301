# Makes a build from conda-forge's compiler and oneDNN run on any system with glibc 2.28.
# Such a system has the libstdc++ of GCC 8, and may have no OpenMP runtime.

set(licenses kancil/licenses)

# The module has its own C++ library, so it shares no symbols, and none of pybind11's state.
file(CONFIGURE OUTPUT core.exports CONTENT "{ global: PyInit__core; local: *; };")
target_link_options(_core PRIVATE -static-libstdc++
                    "LINKER:--version-script=${CMAKE_BINARY_DIR}/core.exports")
target_compile_definitions(_core PRIVATE PYBIND11_COMPILER_TYPE="kancil")

# oneDNN calls a few functions that GCC 8's library lacks. A small library holds GCC's own.
set(onednn_copy "${CMAKE_BINARY_DIR}/${onednn_path}")
set(newer "${CMAKE_BINARY_DIR}/libkancil_newer_cxx.so.1")
execute_process(
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/older_libstdcxx.py"
          "${CMAKE_CXX_COMPILER}" "${onednn_library}" "${onednn_copy}" "${newer}"
  COMMAND_ERROR_IS_FATAL ANY)
install(PROGRAMS "${onednn_copy}" "${newer}" DESTINATION kancil)
install(FILES "${onednn_root}/share/doc/dnnl/LICENSE"
        "${onednn_root}/share/doc/dnnl/THIRD-PARTY-PROGRAMS" DESTINATION ${licenses}/onednn)

# The compiler adds its own folder to the search path of whatever it links.
set_target_properties(_core PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
add_custom_command(TARGET _core POST_BUILD VERBATIM
  COMMAND patchelf --force-rpath --set-rpath "$ORIGIN" $<TARGET_FILE:_core>)
execute_process(COMMAND patchelf --remove-rpath "${newer}" COMMAND_ERROR_IS_FATAL ANY)

# OpenMP's runtime keeps its usual name, under which the loader gives it to PyTorch, or PyTorch's to Kancil.
file(REAL_PATH "${onednn_root}/lib/libgomp.so.1" openmp)
install(PROGRAMS "${openmp}" DESTINATION kancil RENAME libgomp.so.1)
install(FILES "${onednn_root}/share/licenses/gcc-libs/RUNTIME.LIBRARY.EXCEPTION"
        "${CMAKE_CURRENT_LIST_DIR}/gcc/COPYING" "${CMAKE_CURRENT_LIST_DIR}/gcc/README"
        DESTINATION ${licenses}/gcc)
