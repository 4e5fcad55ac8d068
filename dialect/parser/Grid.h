// The constants by which a program names the grid of its tokens.
#ifndef ATTNC_DIALECT_PARSER_GRID_H
#define ATTNC_DIALECT_PARSER_GRID_H

#include "dialect/parser/Object.h"

namespace attnc::syntax {

/// Makes attributes of `token_grid`, `token_grid_start` and `token_brick`. Throws a SourceError.
void declareGrid(ModuleOp module, const Suite &file, const Scope &globals);

} // namespace attnc::syntax

#endif
