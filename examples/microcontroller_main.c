// Firmware for QEMU's mps2-an386, a Cortex-M4. It runs the exported net on each sample in the file "inputs", and
// writes the results to "outputs". Both are files of the host, which it reaches by semihosting.
#include <stdint.h>
#include <stdio.h>

#include "net.h"

#define CPACR (*(volatile uint32_t *)0xE000ED88)  // The Coprocessor Access Control Register.
#define FPU_FULL_ACCESS (0xFu << 20)
#define INITIAL_STACK 0x20010000

void _start(void);  // The C library's entry point, which calls main.

static void reset(void) {
  CPACR |= FPU_FULL_ACCESS;  // The floating-point unit is off after a reset.
  __asm__ volatile("dsb; isb");
  _start();
}

// The vector table, which the CPU reads at address 0 when it starts.
__attribute__((section(".vectors"), used)) static const struct {
  uintptr_t stack;
  void (*reset)(void);
} vectors = {INITIAL_STACK, reset};

int main(void) {
  static float input[NET_INPUT_SIZE], output[NET_OUTPUT_SIZE];
  FILE *inputs = fopen("inputs", "rb");
  FILE *outputs = fopen("outputs", "wb");
  if (!inputs || !outputs) return 1;
  while (fread(input, sizeof input, 1, inputs)) {
    net_predict(input, output);
    fwrite(output, sizeof output, 1, outputs);
  }
  printf("The net's arena has %d bytes.\n", NET_ARENA_BYTES);
  return fclose(outputs);
}
