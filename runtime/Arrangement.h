// Whether a call can take a variant's order of tokens, and the rows that it then has.
#ifndef ATTNC_RUNTIME_ARRANGEMENT_H
#define ATTNC_RUNTIME_ARRANGEMENT_H

#include "runtime/Call.h"

namespace attnc {

/// If the order serves the call, makes QLen and KvLen count rows. Otherwise it changes nothing.
bool arrange(Call &call, const TokenOrder &order);
/// Makes them count tokens again.
void disarrange(Call &call);
/// Makes them count the most rows of any call that is no larger, whatever its scalars are. False
/// if the order serves none of those.
bool arrangeForSizes(Call &call, const TokenOrder &order);

/// Fills in the report's tile sizes and order, for the variant that serves the call.
void describeTiles(const Call &call, const Variant &variant, attnc_tile_report &report);

} // namespace attnc

#endif
