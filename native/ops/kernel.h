// C++ manners for TensorFlow's C API: owned tensors, exceptions that become statuses, registration.
#pragma once

#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "ops/tensorflow_api.h"

namespace martlet {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

class Status {
 public:
  Status() : status_(tf.NewStatus()) {}
  Status(const Status&) = delete;
  ~Status() { tf.DeleteStatus(status_); }
  operator TF_Status*() const { return status_; }

  void check() const {
    if (tf.GetCode(status_) == TF_RESOURCE_EXHAUSTED) throw std::bad_alloc();
    if (tf.GetCode(status_) != TF_OK) throw std::invalid_argument(tf.Message(status_));
  }

  // Whether `call` succeeded. No exception may reach TensorFlow.
  template <class Call>
  bool guard(Call call) {
    try {
      call();
      return true;
    } catch (const std::bad_alloc&) {
      tf.SetStatus(status_, TF_RESOURCE_EXHAUSTED, "out of memory");
    } catch (const std::exception& error) {
      tf.SetStatus(status_, TF_INVALID_ARGUMENT, error.what());
    }
    return false;
  }

 private:
  TF_Status* status_;
};

class Tensor {
 public:
  explicit Tensor(TF_Tensor* tensor) : tensor_(tensor, tf.DeleteTensor) {}
  TF_DataType type() const { return tf.TensorType(tensor_.get()); }
  size_t size() const { return size_t(tf.TensorElementCount(tensor_.get())); }
  int rank() const { return tf.NumDims(tensor_.get()); }
  int64_t dim(int axis) const { return tf.Dim(tensor_.get(), axis); }
  template <class T>
  T* data() const {
    return static_cast<T*>(tf.TensorData(tensor_.get()));
  }
  template <class T>
  T scalar() const {
    require(size() == 1, "expected a scalar");
    return *data<T>();
  }

 private:
  std::unique_ptr<TF_Tensor, void (*)(TF_Tensor*)> tensor_;
};

class Attributes {
 public:
  explicit Attributes(TF_OpKernelConstruction* construction) : construction_(construction) {}

  int64_t integer(const char* name) {
    int64_t value = 0;
    tf.OpKernelConstruction_GetAttrInt64(construction_, name, &value, status_);
    status_.check();
    return value;
  }

  size_t length(const char* name) { return size(name).first; }

  std::string text(const char* name) {
    std::string value(size(name).second, '\0');
    tf.OpKernelConstruction_GetAttrString(construction_, name, value.data(), value.size(), status_);
    status_.check();
    return value;
  }

  // A flat list of ints or floats, read as structs made of them.
  template <class Struct, class Field = int64_t>
  std::vector<Struct> list(const char* name) {
    const int fields = size(name).first;
    require(fields * sizeof(Field) % sizeof(Struct) == 0, "an attribute has the wrong length");
    std::vector<Struct> values(fields * sizeof(Field) / sizeof(Struct));
    Field* first = reinterpret_cast<Field*>(values.data());
    if constexpr (std::is_same_v<Field, float>)
      tf.OpKernelConstruction_GetAttrFloatList(construction_, name, first, fields, status_);
    else
      tf.OpKernelConstruction_GetAttrInt64List(construction_, name, first, fields, status_);
    status_.check();
    return values;
  }

 private:
  std::pair<int32_t, int32_t> size(const char* name) {
    std::pair<int32_t, int32_t> items_and_bytes;
    tf.OpKernelConstruction_GetAttrSize(construction_, name, &items_and_bytes.first, &items_and_bytes.second, status_);
    status_.check();
    return items_and_bytes;
  }

  TF_OpKernelConstruction* construction_;
  Status status_;
};

// One run of a kernel.
class Call {
 public:
  explicit Call(TF_OpKernelContext* context) : context_(context) {}

  // The next `count` inputs, in the order of the op's definition.
  std::vector<Tensor> inputs(size_t count) {
    require(next_ + count <= size_t(tf.NumInputs(context_)), "too few inputs");
    std::vector<Tensor> tensors;
    tensors.reserve(count);
    while (tensors.size() < count) {
      TF_Tensor* tensor = nullptr;
      tf.GetInput(context_, int(next_++), &tensor, status_);
      status_.check();
      tensors.emplace_back(tensor);
    }
    return tensors;
  }
  Tensor input() { return std::move(inputs(1)[0]); }

  template <class T>
  T* output(int index, const std::vector<int64_t>& shape) {
    static_assert(std::is_same_v<T, float> || std::is_same_v<T, bool> || std::is_same_v<T, int64_t>);
    require(index < tf.NumOutputs(context_), "too few outputs");
    size_t bytes = sizeof(T);
    for (int64_t dim : shape)
      require(dim >= 0 && !__builtin_mul_overflow(bytes, dim, &bytes) && bytes >> 46 == 0, "an output is too large");
    const TF_DataType type = std::is_same_v<T, float> ? TF_FLOAT : std::is_same_v<T, bool> ? TF_BOOL : TF_INT64;
    TF_Tensor* tensor = tf.AllocateOutput(context_, index, type, shape.data(), int(shape.size()), bytes, status_);
    status_.check();
    return Tensor(tensor).data<T>();  // The context keeps the buffer alive.
  }

 private:
  TF_OpKernelContext* context_;
  Status status_;
  size_t next_ = 0;
};

struct Signature {
  std::vector<const char*> inputs, outputs, attributes;
};

// A kernel is constructed from Attributes, and has `void run(Call&) const`. Python sets the shapes.
template <class Kernel>
bool register_op(const char* name, bool stateful, std::initializer_list<Signature> parts) {
  if (!find_tensorflow()) return false;
  TF_OpDefinitionBuilder* op = tf.NewOpDefinitionBuilder(name);
  for (const Signature& part : parts) {
    for (const char* input : part.inputs) tf.OpDefinitionBuilderAddInput(op, input);
    for (const char* output : part.outputs) tf.OpDefinitionBuilderAddOutput(op, output);
    for (const char* attribute : part.attributes) tf.OpDefinitionBuilderAddAttr(op, attribute);
  }
  tf.OpDefinitionBuilderSetIsStateful(op, stateful);
  tf.OpDefinitionBuilderSetShapeInferenceFunction(op, tf.ShapeInferenceContextSetUnknownShape);
  Status status;
  tf.RegisterOpDefinition(op, status);

  const auto create = [](TF_OpKernelConstruction* construction) -> void* {
    Kernel* kernel = nullptr;
    Attributes attributes(construction);
    if (Status failure; !failure.guard([&] { kernel = new Kernel(attributes); }))
      tf.OpKernelConstruction_Failure(construction, failure);
    return kernel;
  };
  const auto run = [](void* kernel, TF_OpKernelContext* context) {
    Call call(context);
    if (Status failure; !failure.guard([&] { static_cast<const Kernel*>(kernel)->run(call); }))
      tf.OpKernelContext_Failure(context, failure);
  };
  const auto destroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  tf.RegisterKernelBuilder(name, tf.NewKernelBuilder(name, "CPU", create, run, destroy), status);
  return tf.GetCode(status) == TF_OK;
}

}  // namespace martlet
