# Everything but the bindings. It knows nothing of Python, so one build serves every version.

file(GLOB_RECURSE sources CONFIGURE_DEPENDS core/*.cpp kernels/*.cpp runtime/*.cpp)
add_library(runtime OBJECT ${sources})
target_link_libraries(runtime PUBLIC DNNL::dnnl OpenMP::OpenMP_CXX)
target_precompile_headers(runtime PRIVATE <algorithm> <atomic> <cmath> <functional> <map> <memory>
                          <numeric> <optional> <sstream> <variant> <oneapi/dnnl/dnnl.hpp>)

file(GLOB loops CONFIGURE_DEPENDS simd/*.cpp)
set(baseline_flags "")
set(avx2_flags -mavx2 -mfma)
set(avx512_flags -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16)
foreach(isa baseline avx2 avx512)
  add_library(simd_${isa} OBJECT ${loops})
  target_compile_options(simd_${isa} PRIVATE ${${isa}_flags} -ffp-contract=fast
                         -fno-strict-aliasing)
  target_compile_definitions(simd_${isa} PRIVATE KANCIL_ISA=${isa})
endforeach()
