// Runs MindSpore Lite's converter in a process of its own, because it can abort.
#include <sys/resource.h>

#include <cstdio>
#include <map>
#include <string>

#include "converter_abi.h"

int main(int argc, char **argv) {
  using namespace mindspore;
  const std::map<std::string, converter::FmkType> formats = {{"mindir", converter::kMindIr},
                                                             {"tflite", converter::kTflite}};
  if (argc != 4 || !formats.count(argv[1])) {
    fputs("usage: mslite_convert mindir|tflite SOURCE OUTPUT_WITHOUT_SUFFIX\n", stderr);
    return 2;
  }
  const rlimit no_core_file{0, 0};
  setrlimit(RLIMIT_CORE, &no_core_file);
  const converter::FmkType format = formats.at(argv[1]);
  Converter tool;
  tool.SetSaveType(kMindIR_Lite);
  // Otherwise images that the source takes as NCHW would have to be given as NHWC.
  tool.SetInputFormat(format == converter::kTflite ? NHWC : NCHW);
  return tool.Convert(format, StringToChar(argv[2]), StringToChar(argv[3]), {}).IsOk() ? 0 : 1;
}
