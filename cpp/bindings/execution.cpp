// Preparing kernels, and running them eagerly or as a program.
#include <pybind11/functional.h>

#include "bindings/bindings.h"
#include "kernels/chain.h"
#include "kernels/movement/movement.h"
#include "kernels/samples.h"
#include "runtime/program.h"

namespace kancil {
namespace {

KernelPtr kernel_for(Device& device, const Request& op, const std::vector<Array>& inputs) {
  std::vector<Layout> layouts;
  for (const Array& input : inputs) layouts.push_back(input.layout);
  return prepare(device, op, layouts);
}

// The stubs that are made from the bindings show None only for an optional.
template <class Pointer>
std::optional<Pointer> or_none(Pointer pointer) {
  return pointer ? std::optional(std::move(pointer)) : std::nullopt;
}

using Timings = std::optional<py::list>;

void report(Timings timings, const Bound& bound) {
  if (!timings) return;
  for (const Bound::Run& run : bound.runs)
    timings->append(py::make_tuple(exposed(run.kernel), run.start, run.end));
}

std::vector<Array> execute(Device& device, const Request& op, const std::vector<Array>& inputs,
                           const Timings& timings) {
  Bound bound = compute(device, [&](Session& session) {
    Bound ready(device, session, kernel_for(device, op, inputs), inputs);
    ready.run(session);
    return ready;
  });
  report(timings, bound);
  return std::move(bound.outputs);
}

// Runs ops whose outputs replace their leading inputs: all of them, or on an error, none. Emptying
// `undo` in the same call leaves Ctrl-C no moment between the writes and their commit.
void update(
    const std::vector<std::tuple<Device*, const Request*, std::vector<Array*>, Timings>>& calls,
    py::list undo) {
  std::vector<Bound> all;
  for (const auto& [device, op, handles, timings] : calls) {
    std::vector<bool> disposable;
    for (size_t i = 0; i < op->outputs.size(); ++i) disposable.push_back(handles[i]->exclusive());
    std::vector<Array> inputs;
    for (const Array* handle : handles) inputs.push_back(*handle);
    all.push_back(compute(*device, [&, &device = *device, &op = *op](Session& session) {
      return Bound(device, session, kernel_for(device, op, inputs), inputs, disposable);
    }));
  }
  for (size_t i = 0; i < all.size(); ++i) {
    compute(*std::get<0>(calls[i]), [&](Session& session) { all[i].run(session); });
    for (size_t k = 0; k < all[i].outputs.size(); ++k)
      finish_write(*std::get<2>(calls[i])[k], all[i].outputs[k]);
  }
  undo.attr("clear")();
  for (size_t i = 0; i < all.size(); ++i) report(std::get<3>(calls[i]), all[i]);
}

// An external that changed layout since planning moves back, and one about to be written leaves
// the memory that it shares. One that is None must not be used by the steps that run.
std::pair<std::vector<Array>, std::vector<double>> replay(
    const Program& program, const std::vector<std::optional<Array*>>& handles,
    const Program::Host& host, bool timed, std::optional<Pause*> pause) {
  Device& device = *program.device;
  std::vector<Array> externals;
  externals.reserve(handles.size());
  for (size_t i = 0; i < program.externals.size(); ++i) {
    const Layout& layout = program.externals[i];
    if (!handles.at(i)) {
      externals.push_back({layout, nullptr});
      continue;
    }
    Array& handle = **handles[i];
    if (!handle.layout.same_logical(layout)) fail("replay: a tensor changed shape");
    const bool moves = handle.layout != layout || (program.written[i] && !handle.exclusive());
    externals.push_back(moves ? arrange(device, handle, layout) : handle);
  }
  std::vector<double> clock;
  std::vector<Array> results;
  {
    py::gil_scoped_release unlocked;
    results = program.replay(externals, host, timed ? &clock : nullptr, pause.value_or(nullptr));
  }
  for (size_t i = 0; i < externals.size(); ++i)
    if (program.written[i]) finish_write(**handles[i], externals[i]);
  return {std::move(results), std::move(clock)};
}

using Places = std::vector<std::pair<size_t, size_t>>;

Kernel make_chain(
    const Device& device,
    const std::vector<std::pair<std::shared_ptr<Kernel>, std::vector<size_t>>>& wiring,
    size_t inputs, size_t outputs, const Places& may_overwrite) {
  std::vector<Link> links;
  for (const auto& [kernel, operands] : wiring) links.push_back({kernel, operands});
  Kernel kernel = chain(device, links, inputs, outputs);
  kernel.may_overwrite = may_overwrite;
  return kernel;
}

Kernel make_sample_chain(const Device& device, const std::vector<SampleLink>& links, size_t inputs,
                         size_t outputs, const Places& may_overwrite) {
  Kernel kernel = chain_samples(device.threads, links, inputs, outputs);
  kernel.may_overwrite = may_overwrite;
  return kernel;
}

Step make_step(std::shared_ptr<Device> device, std::shared_ptr<Kernel> kernel, const Places& inputs,
               const Places& outputs, size_t scratch) {
  Step step{std::move(device), std::move(kernel), {}, {}, scratch};
  for (const auto& [region, offset] : inputs) step.inputs.push_back({region, offset});
  for (const auto& [region, offset] : outputs) step.outputs.push_back({region, offset});
  return step;
}

}  // namespace

void bind_execution(py::module_& module) {
  using Layouts = std::vector<Layout>;
  py::class_<Expression::Term>(module, "Term")
      .def(py::init<std::string, bool, float, float, int, int, int, int>());
  py::class_<Expression>(module, "Expression")
      .def(py::init<size_t, size_t, std::vector<Expression::Term>>());
  py::class_<Request>(module, "Request")
      .def(py::init<std::string, std::map<std::string, Request::Attribute>, Layouts>())
      .def("wishing", &Request::wishing)
      .def_property_readonly("takes_strides", &takes_strides);

  py::class_<Kernel, std::shared_ptr<Kernel>>(module, "Kernel")
      .def(py::init([](Layouts inputs, Layouts outputs) {
        Kernel host{"host", std::move(inputs), std::move(outputs)};
        host.fallible = true;
        return host;
      }))
      .def_readonly("implementation", &Kernel::implementation)
      .def_property_readonly("inputs", [](const Kernel& k) { return k.inputs; })
      .def_property_readonly("outputs", [](const Kernel& k) { return k.outputs; })
      .def_property_readonly("is_view", [](const Kernel& k) { return !k.run && !k.fallible; })
      .def_property_readonly("has_epilogue",
                             [](const Kernel& k) { return k.epilogue != Kernel::Form::left_out; })
      .def_readonly("may_overwrite", &Kernel::may_overwrite)
      .def_property_readonly("weight_transform",
                             [](const Kernel& k) { return or_none(exposed(k.weight_transform)); })
      .def_readonly("scratch", &Kernel::scratch)
      .def_readonly("tasks", &Kernel::tasks)
      .def_readonly("slices", &Kernel::slices)
      .def_readonly("flops", &Kernel::flops)
      .def_readonly("fallible", &Kernel::fallible);

  py::enum_<Role>(module, "Role")
      .value("batched", Role::batched)
      .value("shared", Role::shared)
      .value("summed", Role::summed);
  py::class_<PerSample, Kernel, std::shared_ptr<PerSample>>(module, "PerSample")
      .def_readonly("roles", &PerSample::roles);

  module.def("per_sample", [](Device& single, int threads, const Request& op, const Layouts& inputs,
                              const std::vector<Role>& roles) {
    return compute(
        single, [&](Session&) { return or_none(per_sample(single, threads, op, inputs, roles)); });
  });
  module.def("prepare", [](Device& device, const Request& op, const Layouts& inputs) {
    return compute(device, [&](Session&) { return exposed(prepare(device, op, inputs)); });
  });
  module.def("reorder", [](Device& device, const Layout& from, const Layout& to) {
    return compute(device, [&](Session&) { return exposed(reorder(device, from, to)); });
  });
  module.def("views", views);
  module.def("viewed", viewed);
  module.def("chain", make_chain);
  module.def("chain_samples", make_sample_chain);
  module.def("execute", execute);
  module.def("update", update);

  py::class_<Step>(module, "Step").def(py::init(&make_step));
  py::class_<Pause>(module, "Pause").def(py::init()).def_readonly("step", &Pause::step);
  py::class_<Program>(module, "Program")
      .def(py::init<std::shared_ptr<Device>, std::vector<Step>, size_t, Layouts, std::vector<bool>,
                    Layouts>())
      .def("replay", replay);
}

}  // namespace kancil
