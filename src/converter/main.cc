// Runs MindSpore Lite's converter on a MindIR file in a process of its own, because it can abort.
#include <sys/resource.h>

#include <cstdio>

#include "converter_abi.h"

int main(int argc, char **argv) {
  using namespace mindspore;
  if (argc != 3) {
    fputs("usage: mslite_convert SOURCE OUTPUT_WITHOUT_SUFFIX\n", stderr);
    return 2;
  }
  const rlimit no_core_file{0, 0};
  setrlimit(RLIMIT_CORE, &no_core_file);
  Converter tool;
  tool.SetSaveType(kMindIR_Lite);
  // Otherwise images that the source takes as NCHW would have to be given as NHWC.
  tool.SetInputFormat(NCHW);
  return tool.Convert(converter::kMindIr, StringToChar(argv[1]), StringToChar(argv[2]), {}).IsOk() ? 0 : 1;
}
