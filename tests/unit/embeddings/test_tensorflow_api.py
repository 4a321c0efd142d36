import subprocess
from pathlib import Path

import tensorflow as tf

NATIVE = Path(__file__).parents[3] / "native"
PROGRAM = r"""
#include <string>
#include <type_traits>
#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"
#include "tensorflow/c/tf_tstring.h"
#include "ops/tensorflow_api.h"

#define SAME(result, name, parameters) static_assert(std::is_same_v<decltype(TF_##name), result parameters>);
MARTLET_TF_FUNCTIONS(SAME)
static_assert(sizeof(TF_TString) == 24 && TF_INVALID_ARGUMENT == 3 && TF_RESOURCE_EXHAUSTED == 8);
static_assert(TF_FLOAT == 1 && TF_STRING == 7 && TF_INT64 == 9 && TF_BOOL == 10);

int main() {
  for (size_t size : {0, 5, 22, 23, 300}) {
    const std::string text(size, 'x');
    TF_TString owned, borrowed;
    TF_TString_Init(&owned), TF_TString_Init(&borrowed);
    TF_TString_Copy(&owned, text.data(), size), TF_TString_AssignView(&borrowed, text.data(), size);
    if (martlet::text_of(&owned) != text || martlet::text_of(&borrowed) != text) return 1;
  }
}
"""


def test_our_declarations_agree_with_tensorflows_headers(tmp_path):
    includes = [f"-I{NATIVE}", f"-I{tf.sysconfig.get_include()}"]
    command = ["c++", "-std=c++17", "-xc++", "-", *includes, "-o", tmp_path / "check"]
    compiled = subprocess.run(command, input=PROGRAM, text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr
    assert subprocess.run(tmp_path / "check").returncode == 0
