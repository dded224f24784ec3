/* Stands for a language's own binding of LibTorch: a small model, and its data. Tensors are
 * pointers to at::Tensor, as in the real ones. */
#pragma once

/* NOLINTBEGIN: this is C99 */
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

const char* binding_version(void);
/* Makes the model and 1,000 items on that GPU, or with -1 on the CPU. */
void binding_start(int gpu);
/* 0 and 1 are weights, 2 is a bias, and 3 is a running mean. */
const void* binding_tensor(int number);
/* It lasts until the next call. */
const void* binding_loss(const int64_t* items, int64_t count);
double binding_value(const void* tensor);
double binding_seconds(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND */
