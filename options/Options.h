// The options of Python and of the attnc command. Table.cpp defines each of them once.
#ifndef ATTNC_OPTIONS_OPTIONS_H
#define ATTNC_OPTIONS_OPTIONS_H

#include "attnc/compiler.h"

#include <bitset>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

namespace attnc {

struct Option;

/// Whether messages name an option as `block_m` or as `--block-m`.
enum class Spelling : uint8_t { Keyword, Flag };

/// The values of all options. Most are fields of the C interface, and go to it as they are.
struct Options : attnc_compile_options, attnc_call {
  Options()
      : attnc_compile_options{sizeof(attnc_compile_options)}, attnc_call{sizeof(attnc_call)} {}

  int32_t isBshd = 0, pagesAreHnd = 0, keepsPlan = 1, alwaysQuantises = 0;
  double givenScale = 0;
  /// By the options' places in the table. A flag that was given as false is only `declined`.
  std::bitset<128> given, declined;

  attnc_call &call() { return *this; }
  const attnc_call &call() const { return *this; }
  bool has(const Option &option) const;
  /// Whether a flag was given as either true or false, so that its default does not apply.
  bool decides(const Option &flag) const;
  void markGiven(const Option &option);
  /// Refuses an option that lacks one it needs, or that comes with one it excludes.
  void checkTogether(Spelling spelling) const;
};

struct Option {
  enum class Kind : uint8_t {
    Flag,
    Choice,
    Integer,
    Bytes, // an integer that the command also takes as "1GiB"
    Real,
    Value, // a number or a tensor
    Tensor
  };
  /// Who takes it. `Lists` is attnc.BlockLists, and `Run` is run, check, bench and tune. The
  /// Python package sets a `Wanted` one itself, from the results that a method is asked for.
  enum User : uint8_t { Python = 1, Lists = 2, Compile = 4, Run = 8, Show = 16, Wanted = 32 };
  /// An option in attnc_compile_options selects a kernel, and so is part of every cache key.
  using Field =
      std::variant<int32_t attnc_compile_options::*, int32_t attnc_call::*, int64_t attnc_call::*,
                   uint64_t attnc_call::*, double attnc_call::*, const attnc_value * attnc_call::*,
                   const attnc_tensor * attnc_call::*, int32_t Options::*, double Options::*>;

  /// The keyword. With dashes in place of its underscores, it is the flag too.
  std::string_view name;
  Kind kind;
  Field field;
  int users;
  /// Whole sentences, for --help and for docs/options.md.
  std::string_view help;
  /// Where the manual says more.
  std::string_view page;

  std::vector<std::pair<std::string, int32_t>> choices;
  /// Of an integer. The most is what its field holds.
  int64_t least = 1;
  /// Of a tensor.
  int32_t dtype = ATTNC_I32;
  /// Whether the tiles that a plan lists depend on a tensor's contents.
  bool inMask = false;
  /// It needs one of `needs`, and none of `excludes` may come with it.
  std::vector<std::string_view> needs, excludes;
  /// Where a bundle states the value that it was compiled with.
  int32_t attnc_bundle_info::*fixed = nullptr;
  /// A flag with a syntax of its own, which the command parses by hand.
  std::string_view ownFlag;

  size_t index() const;
  bool selectsKernel() const { return field.index() == 0; }
  std::string spelled(Spelling spelling) const;
  /// What it takes, as in "an integer from 1 to below 2^31".
  std::string values() const;
  bool accepts(__int128 integer) const;
  std::optional<int32_t> choose(std::string_view choice) const;

  // These store a value that is known to be acceptable, and mark the option as given.
  void setInteger(Options &options, __int128 integer) const;
  void setReal(Options &options, double number) const;
  void setValue(Options &options, const attnc_value *value) const;
  void setTensor(Options &options, const attnc_tensor *tensor) const;

  /// Of an option that selects a kernel.
  int32_t in(const attnc_compile_options &options) const { return options.*std::get<0>(field); }
  int32_t &in(attnc_compile_options &options) const { return options.*std::get<0>(field); }
  /// `shown` is the value as the user wrote it.
  [[noreturn]] void refuse(Spelling spelling, std::string_view shown) const;
};

std::span<const Option> allOptions();
/// The first with that name. It searches the table, so a caller that is in a hurry keeps the
/// result.
const Option &optionNamed(std::string_view name);

/// Equal for two requests only if all options that select a kernel are.
std::string kernelKey(const attnc_compile_options &options);

} // namespace attnc

#endif
