// Finds programs that are valid, but whose mask, score or sink cannot be what was meant.
#ifndef ATTNC_DIALECT_PARSER_HOOKS_H
#define ATTNC_DIALECT_PARSER_HOOKS_H

#include "dialect/parser/Syntax.h"

namespace attnc::syntax {

/// Throws SourceError for a hook whose parameters are named in the wrong order, and for anything
/// unused that could be meant as a hook.
void checkHooks(const Suite &file);

} // namespace attnc::syntax

#endif
