// Tiles that `attnc tune` found, as one small file for each problem. docs/architectures.md has the
// format.
#ifndef ATTNC_LOWERING_TUNING_H
#define ATTNC_LOWERING_TUNING_H

#include "runtime/Bundle.h"

#include <optional>

namespace attnc {

/// For the variant's architecture and direction. A file that cannot be used counts as none.
std::optional<Tiles> recallTiles(const Bundle &bundle, const Variant &variant);
/// Gives the file's path. Throws an Error.
std::string rememberTiles(const Bundle &bundle, const Variant &variant);

} // namespace attnc

#endif
