// Runs passes on MLIR text, one at a time or as the compiler's pipelines.
#include "lowering/passes/Passes.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"

namespace attnc {
#define GEN_PASS_REGISTRATION
#include "lowering/passes/Passes.h.inc"
} // namespace attnc

int main(int argc, char **argv) {
  attnc::registerPasses();
  mlir::registerCanonicalizerPass();
  mlir::registerCSEPass();
  mlir::PassPipelineRegistration<>("attn-prepare", "Every pass before attn-schedule",
                                   [](mlir::OpPassManager &passes) {
                                     attnc::addSimplificationPasses(passes);
                                     attnc::addExpansionPasses(passes);
                                   });
  mlir::PassPipelineRegistration<>("tile-lower", "Every pass after attn-schedule",
                                   attnc::addLoweringPasses);
  mlir::DialectRegistry registry;
  attnc::registerDialects(registry);
  registry.insert<mlir::LLVM::LLVMDialect, mlir::NVVM::NVVMDialect>();
  return mlir::asMainReturnCode(mlir::MlirOptMain(argc, argv, "attnc's passes\n", registry));
}
