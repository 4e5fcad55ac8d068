#ifndef ATTNC_SIMULATOR_SIMULATEDDEVICE_H
#define ATTNC_SIMULATOR_SIMULATEDDEVICE_H

#include "attnc/simulator.h"
#include "dialect/Dialects.h"
#include "runtime/Device.h"

namespace attnc::sim {

/// Compiles a bundle's source again for one of its variants, which it replaces with the new one.
using Rebuild = std::function<OwningOpRef<ModuleOp>(MLIRContext &context, const Bundle &bundle,
                                                    Variant &variant)>;

std::shared_ptr<Device> openSimulator(const attnc_simulator_options &options, Rebuild rebuild);

} // namespace attnc::sim

#endif
