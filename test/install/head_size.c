/* Prints the head size of a bundle. */
#include <attnc/runtime.h>

#include <stdio.h>

int main(int count, char **arguments) {
  attnc_bundle *bundle = NULL;
  attnc_bundle_info info = {sizeof info};
  if (attnc_bundle_load_file(arguments[count - 1], &bundle) != ATTNC_OK ||
      attnc_bundle_get_info(bundle, &info) != ATTNC_OK) {
    puts(attnc_last_error());
    return 1;
  }
  printf("%d\n", info.head_dim);
  attnc_bundle_free(bundle);
  return 0;
}
