// attnc/compiler.h
#include "lowering/Compile.h"
#include "runtime/Error.h"

using namespace attnc;

// NOLINTNEXTLINE(readability-identifier-naming): the C interface names it.
struct attnc_output {
  attnc_bundle bundle;
  std::string bytes;
};

attnc_status attnc_compile(const char *source, size_t size, const attnc_compile_options *options,
                           attnc_output **output) {
  return guarded([&] {
    attnc_output *&result = given(output, "output") = nullptr;
    require(source != nullptr || size == 0, "source is NULL");
    Compiled compiled = compile({source, size}, readStruct(options, "options"));
    result = new attnc_output{{std::make_shared<Bundle>(std::move(compiled.bundle))},
                              std::move(compiled.output)};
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
