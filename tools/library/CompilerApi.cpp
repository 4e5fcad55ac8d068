// attnc/compiler.h
#include "lowering/Compile.h"
#include "lowering/Tuning.h"
#include "runtime/Error.h"

using namespace attnc;

// NOLINTNEXTLINE(readability-identifier-naming): the C interface names it.
struct attnc_output {
  attnc_bundle bundle;
  std::string bytes;
  bool wasCached;
};

attnc_status attnc_compile(const char *source, size_t size, const attnc_compile_options *options,
                           attnc_output **output) {
  return guarded([&] {
    attnc_output *&result = given(output, "output") = nullptr;
    require(source != nullptr || size == 0, "source is NULL");
    Compiled compiled = compile({source, size}, readStruct(options, "options"));
    result = new attnc_output{{std::make_shared<Bundle>(std::move(compiled.bundle))},
                              std::move(compiled.output),
                              compiled.wasCached};
  });
}

void attnc_output_free(attnc_output *output) { delete output; }

const void *attnc_output_data(const attnc_output *output, size_t *size) {
  if (size)
    *size = output ? output->bytes.size() : 0;
  return output ? output->bytes.c_str() : nullptr;
}

const attnc_bundle *attnc_output_bundle(const attnc_output *output) {
  return output ? &output->bundle : nullptr;
}

int32_t attnc_output_was_cached(const attnc_output *output) { return output && output->wasCached; }

attnc_status attnc_remember_tiles(const attnc_bundle *handle, int32_t backward, const char **path) {
  return guarded([&] {
    const Bundle &bundle = *given(handle, "bundle").contents;
    auto variant = std::ranges::find_if(bundle.variants, [&](const Variant &x) {
      return x.direction == (backward ? Direction::Backward : Direction::Forward) && !x.tinyLen;
    });
    require(variant != bundle.variants.end(), "the bundle has no backward pass");
    thread_local std::string written;
    written = rememberTiles(bundle, *variant);
    if (path)
      *path = written.c_str();
  });
}
