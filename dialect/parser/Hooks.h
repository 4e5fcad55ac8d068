// Finds programs that are valid, but whose hooks cannot be what was meant.
#ifndef ATTNC_DIALECT_PARSER_HOOKS_H
#define ATTNC_DIALECT_PARSER_HOOKS_H

#include "dialect/parser/Syntax.h"

namespace attnc::syntax {

/// Throws SourceError for a hook whose parameters are named in the wrong order, and for anything
/// unused that could be meant as a hook.
void checkHooks(const Suite &file);

/// Whether the file's `weight` or `gate`, if it is a function, is that hook. One that the mask, the
/// score or the sink uses is only a helper.
bool standsAlone(const Suite &file, std::string_view name);

} // namespace attnc::syntax

#endif
