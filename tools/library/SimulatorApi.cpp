// attnc/simulator.h
#include "dialect/ForkGuard.h"
#include "lowering/Compile.h"
#include "runtime/Error.h"
#include "simulator/Interruption.h"
#include "simulator/Judge.h"
#include "simulator/SimulatedDevice.h"

using namespace attnc;

static OwningOpRef<ModuleOp> rebuild(MLIRContext &context, const Bundle &bundle, Variant &variant) {
  Scheduled scheduled = buildKernels(context, bundle, variant);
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

void attnc_set_interrupt_check(int32_t (*shouldStop)(void *), void *user) {
  sim::setInterruptCheck(shouldStop, user);
}

namespace {
/// A bundle's program, as the references take it.
struct Parsed {
  Parsed(const Bundle &bundle, bool differentiates) {
    ForkGuard guard;
    context = makeContext();
    program = parseForReference(*context, bundle, differentiates);
  }

  std::unique_ptr<MLIRContext> context;
  OwningOpRef<ModuleOp> program;
};
} // namespace

static void reference(const attnc_bundle *handle, const attnc_call *call, int32_t kind,
                      Direction direction) {
  require(kind >= ATTNC_REFERENCE_TRUTH && kind <= ATTNC_REFERENCE_QUANTIZED_PLAIN, "kind is ",
          kind, ", which is no attnc_reference_kind");
  const Bundle &bundle = *given(handle, "bundle").contents;
  Parsed parsed(bundle, direction == Direction::Backward || direction == Direction::Tangents);
  sim::computeReference(*parsed.program, bundle,
                        {bundle, call, Call::Purpose::Reference, direction}, direction, kind);
}

attnc_status attnc_reference(const attnc_bundle *bundle, const attnc_call *call, int32_t kind) {
  return guarded([&] { reference(bundle, call, kind, Direction::Forward); });
}

attnc_status attnc_reference_backward(const attnc_bundle *bundle, const attnc_call *call,
                                      int32_t kind) {
  return guarded([&] { reference(bundle, call, kind, Direction::Backward); });
}

attnc_status attnc_reference_statistics(const attnc_bundle *bundle, const attnc_call *call,
                                        int32_t kind) {
  return guarded([&] { reference(bundle, call, kind, Direction::Statistics); });
}

attnc_status attnc_reference_tangents(const attnc_bundle *bundle, const attnc_call *call,
                                      int32_t kind) {
  return guarded([&] { reference(bundle, call, kind, Direction::Tangents); });
}

// NOLINTNEXTLINE(readability-identifier-naming): the C interface names it.
struct attnc_judge {
  attnc_judge(std::shared_ptr<const Bundle> ofBundle, const attnc_judge_options &options)
      : bundle(std::move(ofBundle)), parsed(*bundle, bundle->problem.backward),
        judge(*parsed.program, *bundle, options) {}

  std::shared_ptr<const Bundle> bundle;
  Parsed parsed;
  sim::Judge judge;
  std::string text, json;
};

attnc_status attnc_judge_create(const attnc_bundle *bundle, const attnc_judge_options *options,
                                attnc_judge **judge) {
  return guarded([&] {
    attnc_judge *&result = given(judge, "judge") = nullptr;
    result = new attnc_judge(given(bundle, "bundle").contents,
                             options ? readStruct(options, "options") : attnc_judge_options{});
  });
}

void attnc_judge_free(attnc_judge *judge) { delete judge; }

attnc_status attnc_judge_expect(attnc_judge *judge, const attnc_call *call) {
  return guarded([&] { given(judge, "judge").judge.expect(call); });
}

attnc_status attnc_judge_add(attnc_judge *judge, const attnc_call *call) {
  return guarded([&] { given(judge, "judge").judge.add(call); });
}

attnc_status attnc_judge_finish(attnc_judge *judge, attnc_verdict *verdict) {
  return guarded([&] {
    sim::Findings findings = given(judge, "judge").judge.finish();
    require(!findings.results.empty(), "no results have been added to the judge");
    judge->text = findings.text();
    judge->json = findings.json();
    writeStruct(verdict, {0, findings.passes(), judge->text.c_str(), judge->json.c_str()},
                "verdict");
  });
}

attnc_status attnc_reference_mask(const attnc_bundle *handle, const attnc_call *call,
                                  const attnc_mask_window *window, uint8_t *visible) {
  return guarded([&] {
    const Bundle &bundle = *given(handle, "bundle").contents;
    sim::evaluateMask(*Parsed(bundle, false).program, bundle, {bundle, call, Call::Purpose::Plan},
                      readStruct(window, "window"), &given(visible, "visible"));
  });
}
