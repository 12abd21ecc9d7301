#include <dlfcn.h>

#include "bindings/bindings.h"
#include "core/headroom.h"
#include "core/seats.h"
#include "onednn_path.h"
#include "simd/simd.h"

namespace kancil {
namespace {

// Our library is loaded by its path, but one in the global scope would still get our calls.
const dnnl_version_t* checked_onednn() {
  void* const ours = dlopen(KANCIL_ONEDNN, RTLD_LAZY | RTLD_NOLOAD);
  void* const called = reinterpret_cast<void*>(&dnnl_version);
  Dl_info other;
  if (ours && dlsym(ours, "dnnl_version") != called && dladdr(called, &other))
    fail<std::runtime_error>("another oneDNN, ", other.dli_fname,
                             ", would replace Kancil's: it was loaded globally, as by LD_PRELOAD "
                             "or RTLD_GLOBAL. Import kancil before whatever loads it");
  const dnnl_version_t* loaded = dnnl_version();
  if (loaded->major != DNNL_VERSION_MAJOR || loaded->minor < DNNL_VERSION_MINOR)
    fail<std::runtime_error>("Kancil was built for oneDNN ", DNNL_VERSION_MAJOR, ".",
                             DNNL_VERSION_MINOR, ", but this process has loaded ", loaded->major,
                             ".", loaded->minor);
  if (loaded->cpu_runtime != DNNL_RUNTIME_OMP)
    fail<std::runtime_error>("Kancil needs an OpenMP build of oneDNN, but " KANCIL_ONEDNN
                             " has another threading runtime");
  return loaded;
}

}  // namespace
}  // namespace kancil

PYBIND11_MODULE(_core, module) {
  using namespace kancil;
  const dnnl_version_t* loaded = checked_onednn();

  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Unsupported& error) {
      py::set_error(PyExc_NotImplementedError, error.what());
    }
  });

  module.def("onednn_version", [loaded] {
    return py::str("{}.{}.{}").format(loaded->major, loaded->minor, loaded->patch);
  });
  module.def("isa", [] {
    static const char* const names[] = {"baseline", "avx2", "avx512"};
    return names[static_cast<int>(simd::isa())];
  });
  module.def("has_native_bf16", [] { return machine().bf16; });
  module.def("has_amx", [] { return machine().amx; });
  module.def("bf16_speed", [] { return machine().bf16_speed; });
  module.def("set_memory_limits", set_memory_limits);
  module.def("available_memory", available_memory);
  module.def("openmp_cpus", openmp_cpus);
  module.def("set_seats", set_seats);

  py::class_<Device, std::shared_ptr<Device>>(module, "Device")
      .def(py::init<int, bool, bool, size_t>())
      .def_readonly("threads", &Device::threads)
      .def("cache_info",
           [](Device& device) {
             const CacheInfo info = device.cache.info();
             return std::tuple(info.hits, info.misses, info.entries, info.capacity);
           })
      .def("pool_usage",
           [](Device& device) {
             const Pool::Usage usage = device.pool->usage();
             return std::tuple(usage.live_bytes, usage.allocations);
           })
      .def("clear_cache", [](Device& device) { device.cache.clear(); })
      .def("trim", [](Device& device) { device.pool->trim(); });

  bind_arrays(module);
  bind_execution(module);
  bind_setting(module);
}
