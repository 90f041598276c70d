// The names and values of upstream's status_c.h. Read by cffi and by the bridge, so no preprocessor lines.

enum MSCompCode {
  kMSCompCodeCore = 0x00000000,
  kMSCompCodeMD = 0x10000000,
  kMSCompCodeME = 0x20000000,
  kMSCompCodeMC = 0x30000000,
  kMSCompCodeLite = 0xF0000000
};

typedef enum MSStatus {
  kMSStatusSuccess = 0,
  kMSStatusCoreFailed = 1,
  kMSStatusLiteError = 0xFFFFFFFF,
  kMSStatusLiteNullptr = 0xFFFFFFFE,
  kMSStatusLiteParamInvalid = 0xFFFFFFFD,
  kMSStatusLiteNoChange = 0xFFFFFFFC,
  kMSStatusLiteSuccessExit = 0xFFFFFFFB,
  kMSStatusLiteMemoryFailed = 0xFFFFFFFA,
  kMSStatusLiteNotSupport = 0xFFFFFFF9,
  kMSStatusLiteThreadPoolError = 0xFFFFFFF8,
  kMSStatusLiteUninitializedObj = 0xFFFFFFF7,
  kMSStatusLiteFileError = 0xFFFFFFF6,
  kMSStatusLiteServiceDeny = 0xFFFFFFF5,
  kMSStatusLiteModelRebuild = 0xFFFFFFF4,
  kMSStatusLiteOutOfTensorRange = 0xFFFFFF9C,
  kMSStatusLiteInputTensorError = 0xFFFFFF9B,
  kMSStatusLiteReentrantError = 0xFFFFFF9A,
  kMSStatusLiteGraphFileError = 0xFFFFFF38,
  kMSStatusLiteNotFindOp = 0xFFFFFED4,
  kMSStatusLiteInvalidOpName = 0xFFFFFED3,
  kMSStatusLiteInvalidOpAttr = 0xFFFFFED2,
  kMSStatusLiteOpExecuteFailure = 0xFFFFFED1,
  kMSStatusLiteFormatError = 0xFFFFFE70,
  kMSStatusLiteInferError = 0xFFFFFE0C,
  kMSStatusLiteInferInvalid = 0xFFFFFE0B,
  kMSStatusLiteInputParamInvalid = 0xFFFFFDA8
} MSStatus;
