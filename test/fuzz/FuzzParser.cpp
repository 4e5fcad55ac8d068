// Any text gives valid IR, or an error with a place.
#include "dialect/Dialects.h"
#include "dialect/parser/Program.h"
#include "mlir/IR/Verifier.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer names it.
extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  std::unique_ptr<mlir::MLIRContext> context = attnc::makeContext();
  try {
    if (failed(mlir::verify(*attnc::parseProgram(*context, {data, size}, "f"))))
      std::abort();
    attnc::lintProgram({data, size}, "f");
  } catch (const attnc::ProgramError &error) {
    if (!std::string_view(error.what()).starts_with("f:"))
      std::abort();
  }
  return 0;
}
