// The part of TensorFlow's stable C API that the ops use. Declaring it here means that building
// needs no TensorFlow, and that one build serves many versions. A test holds these declarations
// against TensorFlow's own headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

#ifndef TENSORFLOW_C_KERNELS_H_
struct TF_KernelBuilder;
struct TF_OpDefinitionBuilder;
struct TF_OpKernelConstruction;
struct TF_OpKernelContext;
struct TF_ShapeInferenceContext;
struct TF_Status;
struct TF_Tensor;
struct TF_TString {
  uint64_t opaque[3];
};
enum TF_Code { TF_OK = 0, TF_INVALID_ARGUMENT = 3, TF_RESOURCE_EXHAUSTED = 8 };
enum TF_DataType { TF_FLOAT = 1, TF_STRING = 7, TF_INT64 = 9, TF_BOOL = 10, TF_UINT64 = 23 };
#endif

// clang-format off
#define MARTLET_TF_FUNCTIONS(X)                                                                              \
  X(TF_Status*, NewStatus, ())                                                                               \
  X(void, DeleteStatus, (TF_Status*))                                                                        \
  X(void, SetStatus, (TF_Status*, TF_Code, const char*))                                                     \
  X(TF_Code, GetCode, (const TF_Status*))                                                                    \
  X(const char*, Message, (const TF_Status*))                                                                \
  X(void, DeleteTensor, (TF_Tensor*))                                                                        \
  X(TF_DataType, TensorType, (const TF_Tensor*))                                                             \
  X(int, NumDims, (const TF_Tensor*))                                                                        \
  X(int64_t, Dim, (const TF_Tensor*, int))                                                                   \
  X(int64_t, TensorElementCount, (const TF_Tensor*))                                                         \
  X(void*, TensorData, (const TF_Tensor*))                                                                   \
  X(TF_OpDefinitionBuilder*, NewOpDefinitionBuilder, (const char*))                                          \
  X(void, OpDefinitionBuilderAddInput, (TF_OpDefinitionBuilder*, const char*))                               \
  X(void, OpDefinitionBuilderAddOutput, (TF_OpDefinitionBuilder*, const char*))                              \
  X(void, OpDefinitionBuilderAddAttr, (TF_OpDefinitionBuilder*, const char*))                                \
  X(void, OpDefinitionBuilderSetIsStateful, (TF_OpDefinitionBuilder*, bool))                                 \
  X(void, OpDefinitionBuilderSetShapeInferenceFunction,                                                      \
    (TF_OpDefinitionBuilder*, void (*)(TF_ShapeInferenceContext*, TF_Status*)))                              \
  X(void, ShapeInferenceContextSetUnknownShape, (TF_ShapeInferenceContext*, TF_Status*))                     \
  X(void, RegisterOpDefinition, (TF_OpDefinitionBuilder*, TF_Status*))                                       \
  X(TF_KernelBuilder*, NewKernelBuilder, (const char*, const char*, void* (*)(TF_OpKernelConstruction*),     \
                                          void (*)(void*, TF_OpKernelContext*), void (*)(void*)))            \
  X(void, RegisterKernelBuilder, (const char*, TF_KernelBuilder*, TF_Status*))                               \
  X(void, OpKernelConstruction_GetAttrSize,                                                                  \
    (TF_OpKernelConstruction*, const char*, int32_t*, int32_t*, TF_Status*))                                 \
  X(void, OpKernelConstruction_GetAttrInt64, (TF_OpKernelConstruction*, const char*, int64_t*, TF_Status*))  \
  X(void, OpKernelConstruction_GetAttrInt64List,                                                             \
    (TF_OpKernelConstruction*, const char*, int64_t*, int, TF_Status*))                                      \
  X(void, OpKernelConstruction_GetAttrFloatList,                                                             \
    (TF_OpKernelConstruction*, const char*, float*, int, TF_Status*))                                        \
  X(void, OpKernelConstruction_GetAttrString,                                                                \
    (TF_OpKernelConstruction*, const char*, char*, size_t, TF_Status*))                                      \
  X(void, OpKernelConstruction_Failure, (TF_OpKernelConstruction*, TF_Status*))                              \
  X(void, OpKernelContext_Failure, (TF_OpKernelContext*, TF_Status*))                                        \
  X(int, NumInputs, (TF_OpKernelContext*))                                                                   \
  X(int, NumOutputs, (TF_OpKernelContext*))                                                                  \
  X(void, GetInput, (TF_OpKernelContext*, int, TF_Tensor**, TF_Status*))                                     \
  X(TF_Tensor*, AllocateOutput, (TF_OpKernelContext*, int, TF_DataType, const int64_t*, int, size_t, TF_Status*))
// clang-format on

namespace martlet {

struct TensorFlowApi {
#define MARTLET_MEMBER(result, name, parameters) result(*name) parameters;
  MARTLET_TF_FUNCTIONS(MARTLET_MEMBER)
#undef MARTLET_MEMBER
};

// The text of a string tensor's element. Not every TensorFlow exports functions for this, but the
// layout is part of its ABI: the two lowest bits tell the form, and the size stands above them.
inline std::string_view text_of(const TF_TString* string) {
  const char* raw = reinterpret_cast<const char*>(string);
  uint64_t words[3];
  std::memcpy(words, raw, sizeof words);
  enum { kInline, kOwned, kRelative, kBorrowed };
  switch (words[0] & 3) {
    case kInline:
      return {raw + 1, size_t(uint8_t(words[0]) >> 2)};
    case kRelative:
      return {raw + (words[0] >> 32), uint32_t(words[0]) >> 2};
    default:
      return {reinterpret_cast<const char*>(words[(words[0] & 3) == kOwned ? 2 : 1]), words[0] >> 2};
  }
}

// Filled from the TensorFlow that the process has loaded.
extern TensorFlowApi tf;
bool find_tensorflow();

}  // namespace martlet
