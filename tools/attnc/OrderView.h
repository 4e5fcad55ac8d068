// A kernel's own order of tokens, for people to look at.
#ifndef ATTNC_TOOLS_ATTNC_ORDERVIEW_H
#define ATTNC_TOOLS_ATTNC_ORDERVIEW_H

#include "attnc/runtime.h"
#include "runtime/TokenOrder.h"

#include <string>

namespace attnc::command {

/// The order of a report that has one, for a sequence of that length.
TokenLayout layoutOf(const attnc_tile_report &report, int64_t length, int64_t first);

/// The start of the grid, with a letter for each token that tells its brick.
std::string drawBricks(const TokenLayout &layout);

} // namespace attnc::command

#endif
