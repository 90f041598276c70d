// The program `mslite_convert`, which converts a MindIR file to a .ms file with MindSpore Lite's converter. Python runs
// it as a child process, because the converter can abort.
#include <sys/resource.h>

#include <cstdio>

#include "wheel_abi.h"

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
  const Status status = tool.Convert(converter::kMindIr, StringToChar(argv[1]), StringToChar(argv[2]), {});
  return status.IsOk() ? 0 : 1;
}
