// The files that the compiler keeps for a user between runs.
#ifndef ATTNC_LOWERING_USERFILES_H
#define ATTNC_LOWERING_USERFILES_H

#include <string>
#include <system_error>

namespace attnc {

/// What `variable` names, else attnc/`name` in the user's cache folder. Empty if there is none.
std::string userFolder(const char *variable, const char *name);

/// Makes the folder if need be. A reader sees the old file or the new one, never a part, and a
/// killed writer leaves at most a file whose name starts with the path.
std::error_code writeAtomically(const std::string &path, std::string_view bytes);

} // namespace attnc

#endif
