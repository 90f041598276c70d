// The signatures of upstream's model_c.h.

typedef void *MSModelHandle;
typedef void *MSTrainCfgHandle;

typedef struct MSTensorHandleArray {
  size_t handle_num;
  MSTensorHandle *handle_list;
} MSTensorHandleArray;

typedef struct MSShapeInfo {
  size_t shape_num;
  int64_t shape[32];
} MSShapeInfo;

typedef struct MSCallBackParamC {
  char *node_name;
  char *node_type;
} MSCallBackParamC;

// The result is ignored: a callback cannot stop a run.
typedef bool (*MSKernelCallBackC)(MSTensorHandleArray inputs, MSTensorHandleArray outputs, MSCallBackParamC node);

MSTrainCfgHandle MSTrainCfgCreate(void);
void MSTrainCfgDestroy(MSTrainCfgHandle *config);
// The caller frees the array and each name.
char **MSTrainCfgGetLossName(MSTrainCfgHandle config, size_t *count);
void MSTrainCfgSetLossName(MSTrainCfgHandle config, const char **names, size_t count);
MSOptimizationLevel MSTrainCfgGetOptimizationLevel(MSTrainCfgHandle config);
void MSTrainCfgSetOptimizationLevel(MSTrainCfgHandle config, MSOptimizationLevel level);

MSModelHandle MSModelCreate(void);
void MSModelDestroy(MSModelHandle *model);

// The model owns the context and the config from here on, unless a train build cannot load the model's bytes.
MSStatus MSModelBuild(MSModelHandle model, const void *data, size_t size, MSModelType type, MSContextHandle context);
MSStatus MSModelBuildFromFile(MSModelHandle model, const char *path, MSModelType type, MSContextHandle context);
MSStatus MSTrainModelBuild(MSModelHandle model, const void *data, size_t size, MSModelType type,
                           MSContextHandle context, MSTrainCfgHandle config);
MSStatus MSTrainModelBuildFromFile(MSModelHandle model, const char *path, MSModelType type, MSContextHandle context,
                                   MSTrainCfgHandle config);

// Input and output handles belong to the model.
MSTensorHandleArray MSModelGetInputs(MSModelHandle model);
MSTensorHandleArray MSModelGetOutputs(MSModelHandle model);
MSTensorHandle MSModelGetInputByTensorName(MSModelHandle model, const char *name);
MSTensorHandle MSModelGetOutputByTensorName(MSModelHandle model, const char *name);
MSStatus MSModelResize(MSModelHandle model, MSTensorHandleArray inputs, MSShapeInfo *shapes, size_t count);
MSStatus MSModelPredict(MSModelHandle model, MSTensorHandleArray inputs, MSTensorHandleArray *outputs,
                        MSKernelCallBackC before, MSKernelCallBackC after);

MSStatus MSRunStep(MSModelHandle model, MSKernelCallBackC before, MSKernelCallBackC after);
bool MSModelGetTrainMode(MSModelHandle model);
MSStatus MSModelSetTrainMode(MSModelHandle model, bool train);
float MSModelGetLearningRate(MSModelHandle model);
MSStatus MSModelSetLearningRate(MSModelHandle model, float rate);
MSStatus MSModelSetupVirtualBatch(MSModelHandle model, int multiplier, float rate, float momentum);
// The caller destroys each handle and frees the array.
MSTensorHandleArray MSModelGetWeights(MSModelHandle model);
MSStatus MSModelUpdateWeights(MSModelHandle model, MSTensorHandleArray weights);

MSStatus MSExportModel(MSModelHandle model, MSModelType type, const char *path, MSQuantizationType quantization,
                       bool inference, char **outputs, size_t count);
// The caller frees `*data`, also after a failure.
MSStatus MSExportModelBuffer(MSModelHandle model, MSModelType type, char **data, size_t *size,
                             MSQuantizationType quantization, bool inference, char **outputs, size_t count);
MSStatus MSExportWeightsCollaborateWithMicro(MSModelHandle model, MSModelType type, const char *path, bool inference,
                                             bool float16, char **changeable, size_t count);

// Upstream declares these four and implements none.
MSStatus MSModelRunStep(MSModelHandle model, MSKernelCallBackC before, MSKernelCallBackC after);
MSStatus MSModelExportWeight(MSModelHandle model, const char *path);
void MSModelSetWorkspace(MSModelHandle model, void *workspace, size_t size);
size_t MSModelCalcWorkspaceSize(MSModelHandle model);
