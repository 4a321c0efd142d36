#include "ops/tensorflow_api.h"

#include <dlfcn.h>

namespace martlet {

TensorFlowApi tf;

// Asking the loaded library for each function keeps its symbols out of the global namespace,
// where they would clash with other packages' copies of protobuf and LLVM.
bool find_tensorflow() {
  void* library = dlopen("libtensorflow_framework.so.2", RTLD_LAZY | RTLD_NOLOAD);
  bool found = library != nullptr;
#define MARTLET_FIND(result, name, parameters) \
  found = found && (tf.name = reinterpret_cast<result(*) parameters>(dlsym(library, "TF_" #name)));
  MARTLET_TF_FUNCTIONS(MARTLET_FIND)
#undef MARTLET_FIND
  return found;
}

}  // namespace martlet
