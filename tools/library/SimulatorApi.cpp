// attnc/simulator.h
#include "lowering/Compile.h"
#include "runtime/Error.h"
#include "simulator/Reference.h"
#include "simulator/SimulatedDevice.h"

using namespace attnc;

static OwningOpRef<ModuleOp> rebuild(MLIRContext &context, const Bundle &bundle, Variant &variant,
                                     bool audits) {
  Scheduled scheduled = buildKernels(context, bundle, variant, audits);
  variant = std::move(scheduled.variant);
  return std::move(scheduled.kernels);
}

attnc_status attnc_device_open_simulator(const attnc_simulator_options *options,
                                         attnc_device **device) {
  return guarded([&] {
    attnc_device *&result = given(device, "device") = nullptr;
    result = new attnc_device{sim::openSimulator(
        options ? readStruct(options, "options") : attnc_simulator_options{}, rebuild)};
  });
}

static void reference(const attnc_bundle *handle, const attnc_call *call, int32_t kind,
                      Direction direction) {
  require(kind == ATTNC_REFERENCE_TRUTH || kind == ATTNC_REFERENCE_PLAIN, "kind is ", kind,
          ", which is no attnc_reference_kind");
  const Bundle &bundle = *given(handle, "bundle").contents;
  std::unique_ptr<MLIRContext> context = makeContext();
  OwningOpRef<ModuleOp> program = parse(*context, bundle);
  if (direction == Direction::Backward)
    differentiate(*program);
  sim::computeReference(*program, bundle, {bundle, call, Call::Purpose::Reference, direction},
                        direction, kind == ATTNC_REFERENCE_PLAIN);
}

attnc_status attnc_reference(const attnc_bundle *bundle, const attnc_call *call, int32_t kind) {
  return guarded([&] { reference(bundle, call, kind, Direction::Forward); });
}

attnc_status attnc_reference_backward(const attnc_bundle *bundle, const attnc_call *call,
                                      int32_t kind) {
  return guarded([&] { reference(bundle, call, kind, Direction::Backward); });
}

attnc_status attnc_reference_mask(const attnc_bundle *handle, const attnc_call *call,
                                  const attnc_mask_window *window, uint8_t *visible) {
  return guarded([&] {
    const Bundle &bundle = *given(handle, "bundle").contents;
    std::unique_ptr<MLIRContext> context = makeContext();
    sim::evaluateMask(*parse(*context, bundle), bundle, {bundle, call, Call::Purpose::Plan},
                      readStruct(window, "window"), &given(visible, "visible"));
  });
}
