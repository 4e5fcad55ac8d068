// What a caller asks to have compiled, checked and stated as a bundle without code.
#ifndef ATTNC_LOWERING_REQUEST_H
#define ATTNC_LOWERING_REQUEST_H

#include "attnc/compiler.h"
#include "dialect/Dialects.h"
#include "runtime/Bundle.h"

namespace attnc {

struct Request {
  Bundle bundle;
  /// States all that decides the code, but for tuning.
  std::string key;
  /// Puts line information in the PTX, for profilers and debuggers.
  bool lineInfo = false;
  /// That of the variants for tiny sequences, or 0 for none.
  int32_t tinyLen = 0;
};

/// Throws an Error that names the option or the line at fault.
Request readRequest(MLIRContext &context, std::string_view source,
                    const attnc_compile_options &options);

/// The program with its `attn.problem`, before any pass.
OwningOpRef<ModuleOp> parse(MLIRContext &context, const Bundle &bundle);

} // namespace attnc

#endif
