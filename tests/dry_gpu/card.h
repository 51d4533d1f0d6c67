/* The state of the dry card, shared by the driver, the runtime and the libraries. */
#pragma once
#include <stddef.h>

enum { OK = 0, OUT_OF_MEMORY = 2, NO_DEVICE = 100, CUDA_12_8 = 12080 };
enum direction { TO_CARD = 1, TO_HOST = 2, ON_CARD = 3 }; /* as cudaMemcpyKind numbers them */

int card_count(void);
int card_attribute(int attribute);
size_t card_total(void);
long card_free(void); /* negative where not even a context fits */

int card_current(void);
void card_select(int device);
void *card_context(void);
void card_set_context(void *context);

int card_allocate(void **pointer, size_t size);
int card_release(void *pointer);
int card_copy(void *target, const void *source, size_t size, enum direction direction);
int card_launch(void);
int new_handle(void *handle);
