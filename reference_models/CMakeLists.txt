# The models and their features need LibTorch alone.
lockstep_add_module(reference_models
  src/convolution.cpp src/features.cpp src/flowavenet.cpp src/flowavenet_layers.cpp src/layers.cpp
  src/matrix_product.cpp src/vocoder.cpp src/waveglow.cpp)
# For the error types, which are a header.
target_include_directories(lockstep_reference_models
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/kernels/include>)

add_subdirectory(program)
