// From the LLVM dialect to PTX and machine code. Everything here throws Error.
#ifndef ATTNC_LOWERING_PTX_BACKEND_H
#define ATTNC_LOWERING_PTX_BACKEND_H

#include "mlir/IR/BuiltinOps.h"

#include <memory>

namespace llvm {
class LLVMContext;
class Module;
class TargetMachine;
} // namespace llvm

namespace attnc {

class Backend {
public:
  /// Translates and optimises.
  Backend(mlir::ModuleOp lowered, int32_t arch);
  ~Backend();

  std::string llvmText() const;
  /// Uses up the module.
  std::string ptx();

private:
  std::unique_ptr<llvm::LLVMContext> context;
  std::unique_ptr<llvm::TargetMachine> machine;
  std::unique_ptr<llvm::Module> module;

  void optimize();
};

/// The name that LLVM and ptxas have for an architecture, with its own instructions.
std::string targetName(int32_t arch);

/// A cubin, or nothing if no ptxas is found or it fails: the CUDA driver can assemble PTX too.
std::string assemble(const std::string &ptx, int32_t arch);

} // namespace attnc

#endif
