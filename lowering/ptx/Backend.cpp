#include "lowering/ptx/Backend.h"

#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "runtime/Error.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/IntrinsicInst.h"
#include "llvm/IR/IntrinsicsNVPTX.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/IR/PatternMatch.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"

#include <mutex>

namespace attnc {

static std::unique_ptr<llvm::TargetMachine> makeMachine(const PtxTarget &ptx) {
  static std::once_flag registered;
  std::call_once(registered, [] {
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
  });
  llvm::Triple triple("nvptx64-nvidia-cuda");
  std::string error;
  const llvm::Target *target = llvm::TargetRegistry::lookupTarget(triple, error);
  if (!target)
    fail(ATTNC_INTERNAL_ERROR, error);
  return std::unique_ptr<llvm::TargetMachine>(
      target->createTargetMachine(triple, ptx.name(), concat("+ptx", ptx.version), {}, std::nullopt,
                                  std::nullopt, llvm::CodeGenOptLevel::Less));
}

/// MLIR's inline assembly has no attributes to say these things with.
static void describeInlinePtx(llvm::Module &module) {
  for (llvm::Function &function : module) {
    for (llvm::Instruction &instruction : llvm::instructions(function)) {
      auto *call = llvm::dyn_cast<llvm::CallInst>(&instruction);
      if (!call || !call->isInlineAsm())
        continue;
      call->setDoesNotThrow();
      if (llvm::cast<llvm::InlineAsm>(call->getCalledOperand())->hasSideEffects()) {
        call->setConvergent();
      } else {
        call->setDoesNotAccessMemory();
        call->addFnAttr(llvm::Attribute::WillReturn);
      }
    }
  }
}

/// ptxas, at least from 12.8 to 13.3, can lose the sign of a negated operand when it fuses two
/// integer minima or maxima into one instruction. So such an operand is subtracted from a zero that
/// ptxas cannot know: no lane is both this one and below it.
static void hideNegationsFromMinMax(llvm::Module &module) {
  using namespace llvm::PatternMatch;
  for (llvm::Function &function : module) {
    for (llvm::Instruction &instruction : llvm::instructions(function)) {
      if (!llvm::isa<llvm::MinMaxIntrinsic>(instruction) || !instruction.getType()->isIntegerTy(32))
        continue;
      for (llvm::Value *operand : llvm::cast<llvm::CallInst>(instruction).args()) {
        auto *negation = llvm::dyn_cast<llvm::Instruction>(operand);
        if (!negation || !match(negation, m_Neg(m_Value())))
          continue;
        llvm::IRBuilder<> b(negation);
        llvm::Value *own = b.CreateIntrinsic(llvm::Intrinsic::nvvm_read_ptx_sreg_lanemask_eq, {});
        llvm::Value *below = b.CreateIntrinsic(llvm::Intrinsic::nvvm_read_ptx_sreg_lanemask_lt, {});
        negation->setOperand(0, b.CreateAnd(own, below));
      }
    }
  }
}

Backend::Backend(mlir::ModuleOp lowered, const PtxTarget &target)
    : context(std::make_unique<llvm::LLVMContext>()), machine(makeMachine(target)) {
  mlir::registerBuiltinDialectTranslation(*lowered.getContext());
  mlir::registerLLVMDialectTranslation(*lowered.getContext());
  mlir::registerNVVMDialectTranslation(*lowered.getContext());
  module = mlir::translateModuleToLLVMIR(lowered, *context, "attnc");
  if (!module)
    fail(ATTNC_INTERNAL_ERROR, "internal compiler error: the kernels do not translate to LLVM");
  module->setTargetTriple(machine->getTargetTriple());
  module->setDataLayout(machine->createDataLayout());
  // A loop that a schedule left rolled is one whose unrolling would cost too many registers.
  module->setModuleInlineAsm(".pragma \"nounroll\";");
  describeInlinePtx(*module);
  optimize();
  hideNegationsFromMinMax(*module);
}

Backend::~Backend() = default;

/// Only clean-ups. The schedule has chosen what lives across its loops, and hoisting or
/// reassociating more would cost it registers; ptxas does the rest.
void Backend::optimize() {
  llvm::LoopAnalysisManager loops;
  llvm::FunctionAnalysisManager functions;
  llvm::CGSCCAnalysisManager components;
  llvm::ModuleAnalysisManager modules;
  llvm::PassBuilder builder(machine.get());
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(components);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, components, modules);
  llvm::ModulePassManager passes;
  llvm::cantFail(builder.parsePassPipeline(
      passes, "function(early-cse,instcombine<no-verify-fixpoint>,simplifycfg,adce)"));
  passes.run(*module, modules);
}

std::string Backend::llvmText() const {
  std::string text;
  llvm::raw_string_ostream out(text);
  module->print(out, nullptr);
  return text;
}

std::string Backend::ptx() {
  llvm::SmallString<0> text;
  llvm::raw_svector_ostream out(text);
  llvm::legacy::PassManager passes;
  if (machine->addPassesToEmitFile(passes, out, nullptr, llvm::CodeGenFileType::AssemblyFile))
    fail(ATTNC_INTERNAL_ERROR, "internal compiler error: LLVM cannot emit PTX");
  passes.run(*module);
  return std::string(text);
}

} // namespace attnc
