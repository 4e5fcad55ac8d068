#ifndef ATTNC_DIALECT_PARSER_PROGRAM_H
#define ATTNC_DIALECT_PARSER_PROGRAM_H

#include "mlir/IR/BuiltinOps.h"

#include <stdexcept>
#include <string_view>

namespace attnc {

/// Its text reads `file:line:column: error: ...`, followed by the line and a caret.
struct ProgramError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Turns .attn text into the `attn` dialect, or throws ProgramError. The source in a bundle of
/// format 1 lacks `hasWeightHooks`: a `weight` or a `gate` there is a helper like any other.
mlir::OwningOpRef<mlir::ModuleOp> parseProgram(mlir::MLIRContext &context, std::string_view source,
                                               std::string_view fileName,
                                               bool hasWeightHooks = true);

/// Throws ProgramError if a valid program's hooks cannot be what was meant. It is for source that
/// is to be compiled: a bundle's source stands for code that exists, and is only parsed.
void lintProgram(std::string_view source, std::string_view fileName);

/// Formats a message of the given severity as a ProgramError's is.
std::string locatedMessage(std::string_view source, std::string_view fileName, unsigned line,
                           unsigned column, std::string_view severity, std::string_view message);

} // namespace attnc

#endif
