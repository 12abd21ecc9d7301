#include "bindings/bindings.h"
#include "simd/simd.h"

PYBIND11_MODULE(_core, module) {
  using namespace kancil;
  const dnnl_version_t* loaded = dnnl_version();
  if (loaded->major != DNNL_VERSION_MAJOR || loaded->minor < DNNL_VERSION_MINOR)
    fail<std::runtime_error>("Kancil was built for oneDNN ", DNNL_VERSION_MAJOR, ".",
                             DNNL_VERSION_MINOR, ", but this process has loaded ", loaded->major,
                             ".", loaded->minor);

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
  module.def("has_native_bf16", has_native_bf16);
  module.def("has_amx", has_amx);
  module.def("bf16_speed", bf16_speed);
  module.def("set_memory_limits", set_memory_limits);
  module.def("openmp_cpus", [] {
    std::vector<int> cpus;
    for (int place = 0; place < omp_get_num_places(); ++place) {
      const size_t start = cpus.size();
      cpus.resize(start + omp_get_place_num_procs(place));
      omp_get_place_proc_ids(place, cpus.data() + start);
    }
    return cpus;
  });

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
