// Firmware for QEMU's mps2-an386, a Cortex-M4. It reads and writes the host's files by semihosting.
#include <stdint.h>
#include <stdio.h>

#include "net.h"

void _start(void);

static void reset(void) {
  *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20;  // Turns the floating-point unit on.
  __asm__ volatile("dsb; isb");
  _start();
}

__attribute__((section(".vectors"), used)) static const struct {
  uintptr_t stack;
  void (*reset)(void);
} vectors = {0x20010000, reset};

int main(void) {
  static float input[NET_INPUT_SIZE], output[NET_OUTPUT_SIZE];
  FILE *inputs = fopen("inputs", "rb"), *outputs = fopen("outputs", "wb");
  if (!inputs || !outputs) return 1;
  while (fread(input, sizeof input, 1, inputs)) {
    net_predict(input, output);
    fwrite(output, sizeof output, 1, outputs);
  }
  printf("The net's arena has %d bytes.\n", NET_ARENA_BYTES);
  return fclose(outputs);
}
