"""The operators of a .ms file, as of MindSpore Lite 2.6, and the attributes of each.

The build also runs this file, to generate the header by which the bridge reads attributes. So it imports nothing.
"""

# The number that a file stores for an operator is its position here, counted from 1.
OPERATORS = """
    Abs Activation ActivationGrad Adam AddFusion AdderFusion AddGrad AddN All ApplyMomentum ArgMaxFusion
    ArgMinFusion Assert Assign AssignAdd AudioSpectrogram AvgPoolFusion AvgPoolGrad BatchNorm BatchNormGrad
    BatchToSpace BatchToSpaceND BiasAdd BinaryCrossEntropy BinaryCrossEntropyGrad BiasAddGrad BroadcastTo Cast Ceil
    Clip Concat Attention Conv2DBackpropFilterFusion Conv2DBackpropInputFusion Conv2DFusion Conv2dTransposeFusion
    Cos ConstantOfShape Crop CustomExtractFeatures CustomNormalize CustomPredict DeConv2DGradFilter Depend
    DepthToSpace DetectionPostProcess DivFusion DivGrad Dropout DropoutGrad Elu Eltwise Equal EmbeddingLookupFusion
    ExpFusion ExpandDims FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel FftReal FftImag Flatten
    FlattenGrad Floor FloorDiv FloorMod Fill FullConnection FusedBatchNorm Gather GatherNd Greater GreaterEqual
    HashtableLookup InstanceNorm LayerNormFusion LeakyRelu Less LessEqual Log LogGrad LogicalAnd LogicalNot
    LogicalOr LpNormalization LRN LshProjection LSTM L2NormalizeFusion MatMulFusion Maximum MaximumGrad
    MaxPoolFusion MaxPoolGrad SwitchLayer Mfcc Minimum MinimumGrad Mod MulFusion MulGrad Neg NegGrad NotEqual
    NonMaxSuppression OneHot OnesLike PadFusion PartialFusion PowerGrad PowFusion PriorBox PReLUFusion
    QuantDTypeCast Rank Range Reciprocal RealDiv ReduceFusion Reshape Resize ReverseSequence ReverseV2 Rfft
    ROIPooling Round Rsqrt ScaleFusion ScatterNd SGD Shape SigmoidCrossEntropyWithLogits
    SigmoidCrossEntropyWithLogitsGrad Sin SkipGram SliceFusion SmoothL1Loss SmoothL1LossGrad Softmax
    SoftmaxCrossEntropyWithLogits SpaceToBatch SpaceToBatchND SpaceToDepth SparseSoftmaxCrossEntropyWithLogits
    SparseToDense Split Sqrt Squeeze Square SquaredDifference Stack StridedSlice SubFusion SubGrad Switch
    TensorListFromTensor TensorListGetItem TensorListReserve TensorListSetItem TensorListStack TileFusion TopKFusion
    Transpose Unique UnsortedSegmentSum Unsqueeze Unstack LSTMGrad Where ZerosLike Select ScatterNdUpdate GRU
    NonZero InvertPermutation Size RandomStandardNormal CropAndResize Erf StridedSliceGrad IsFinite LinSpace
    UniformReal AbsGrad RsqrtGrad SqrtGrad LayerNormGrad ResizeGrad Splice LogSoftmax Call Custom CumSum
    SplitWithOverlap GenOP RaggedRange GLU TensorArray TensorArrayRead TensorArrayWrite Affine AllGather
    ReduceScatter DynamicQuant LSTMGradData LSTMGradWeight RandomNormal NLLLoss NLLLossGrad FormatTranspose GatherD
    GroupNormFusion Log1p TensorScatterAdd SparseFillEmptyRows SparseReshape SparseSegmentSum ScatterElements Triu
    Tril AdamWeightDecay FillV2
""".split()  # noqa: SIM905

# A key lists the operators that have the same attributes. The values are in the notation of `flatbuffer.layout`.
_FIELDS = {
    "Activation": "activation_type:i8 alpha:f32 min_val:f32 max_val:f32 approximate:bool",
    "ActivationGrad": "activation_type:i8 alpha:f32",
    "Adam": "use_locking:bool use_nesterov:bool",
    "AdamWeightDecay": "use_locking:bool",
    "AddFusion DivFusion MulFusion SubFusion": "activation_type:i8",
    "AdderFusion": (
        "format:i32 kernel_size:i64[] stride:i64[] dilation:i64[] pad_mode:i8 pad_list:i64[] group:i64 in_channel:i64 "
        "out_channel:i64 activation_type:i8"
    ),
    "Affine": "context:i64[] output_dim:i64 activation_type:i8 transpose_a:bool transpose_b:bool",
    "All": "keep_dims:i64",
    "AllGather": "group:str rank_size:i32",
    "ApplyMomentum": "use_nesterov:bool use_locking:bool gradient_scale:f32",
    "ArgMaxFusion": "axis:i64 top_k:i64=1 keep_dims:bool out_max_value:bool",
    "ArgMinFusion": "axis:i64 top_k:i64 keep_dims:bool out_max_value:bool",
    "Assert": "summarize:i64",
    "Attention": "head_num:i64 head_size:i64 cross:bool scale:f32",
    "AudioSpectrogram": "window_size:i64 stride:i64 mag_square:bool",
    "AvgPoolFusion MaxPoolFusion": (
        "kernel_size:i64[] strides:i64[] pad:i64[] pad_mode:i8 round_mode:i8 format:i32 global:bool activation_type:i8"
    ),
    "AvgPoolGrad MaxPoolGrad": "kernel_size:i64[] strides:i64[] pad_mode:i8 format:i32",
    "BatchNorm": "epsilon:f32 format:i32 is_training:bool",
    "BatchNormGrad": "epsilon:f32 is_training:bool",
    "BatchToSpace": "block_size:i64[] crops:Rows",
    "BatchToSpaceND": "block_shape:i64[] crops:Rows",
    "BiasAdd": "format:i32",
    "BinaryCrossEntropy NLLLoss NLLLossGrad": "reduction:i8",
    "BinaryCrossEntropyGrad": "reduction:i8=1",
    "BroadcastTo": "shape:i64[]",
    "Call": "is_tail_call:bool=1",
    "Clip": "max:f32 min:f32",
    "Concat OneHot Stack Unstack LogSoftmax ScatterElements": "axis:i64",
    "ConstantOfShape": "data_type:i64 value:f32[]",
    "Conv2DBackpropFilterFusion Conv2DFusion": (
        "format:i32 kernel_size:i64[] stride:i64[] dilation:i64[] pad_mode:i8 pad_list:i64[] mode:i64 group:i64 "
        "in_channel:i64 out_channel:i64 activation_type:i8"
    ),
    "Conv2DBackpropInputFusion": (
        "format:i32 kernel_size:i64[] stride:i64[] dilation:i64[] pad_mode:i8 pad:i64[] pad_list:i64[] mode:i64 "
        "group:i64 in_channel:i64 out_channel:i64 activation_type:i8"
    ),
    "Conv2dTransposeFusion": (
        "format:i32 kernel_size:i64[] stride:i64[] dilation:i64[] pad_mode:i8 pad:i64[] pad_list:i64[] mode:i64 "
        "group:i64 in_channel:i64 out_channel:i64 activation_type:i8 output_paddings:i64[]"
    ),
    "Crop": "axis:i64 offsets:i64[]",
    "CropAndResize": "method:i8 extrapolation_value:f32",
    "CumSum": "exclusive:bool reverse:bool",
    "Custom": "type:str attr:Attribute[]",
    "CustomPredict": "output_num:i64 weight_threshold:f32",
    "DeConv2DGradFilter": (
        "in_channel:i64 out_channel:i64 kernel_size:i64[] pad_mode:i8 pad_list:i64[] stride:i64[] dilation:i64[] "
        "group:i64 format:i32 activation_type:i8"
    ),
    "DepthToSpace": "block_size:i64 format:i32 mode:str",
    "DetectionPostProcess": (
        "format:i32 input_size:i64 scale:f32[] nms_iou_threshold:f32 nms_score_threshold:f32 max_detections:i64 "
        "detections_per_class:i64 max_classes_per_detection:i64 num_classes:i64 use_regular_nms:bool "
        "out_quantized:bool"
    ),
    "Dropout": "keep_prob:f32=0.5",
    "DropoutGrad": "keep_prob:f32",
    "DynamicQuant": (
        "symmetric:bool dst_type:i64=32 activation_channel:bool prefer_axis:i64 transpose:bool prefer_axes:i32[]"
    ),
    "Eltwise": "mode:i8",
    "Elu": "alpha:f32",
    "EmbeddingLookupFusion": "max_norm:f32",
    "ExpFusion": "base:f32=-1 scale:f32=1 shift:f32",
    "FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel": "num_bits:i64 narrow_range:bool",
    "Flatten": "axis:i64=1",
    "FormatTranspose": "src_format:i32=1 dst_format:i32=1",
    "FullConnection": "has_bias:bool use_axis:bool axis:i64 activation_type:i8",
    "FusedBatchNorm": "epsilon:f32=0.0001 momentum:f32=0.9 mode:i64",
    "GLU": "axis:i64=-1",
    "GRU": "bidirectional:bool",
    "GenOP": (
        "activation_type:i8 alpha:f32 min_val:f32 max_val:f32 is_training:bool format:i32 kernel_size:i64[] "
        "stride:i64[] dilation:i64[] pad_mode:i8 pad_list:i64[] mode:i64 group:i64 in_channel:i64 out_channel:i64 "
        "eltwise_mode:i8 has_bias:bool use_axis:bool axis:i64 epsilon:f32=0.0001 momentum:f32=0.9 transpose_a:bool "
        "transpose_b:bool pad:i64[] round_mode:i8 global:bool channel_shared:bool axes:i64[] keep_dims:bool "
        "reduce_mode:i8 reduce_to_end:bool coeff:f32"
    ),
    "GroupNormFusion": "num_groups:i64 epsilon:f32=1e-05 affine:bool=1",
    "InstanceNorm": "epsilon:f32",
    "L2NormalizeFusion": "axis:i64[] epsilon:f32 activation_type:i8",
    "LRN": "depth_radius:i64 bias:f32 alpha:f32 beta:f32 norm_region:str",
    "LSTM": (
        "bidirectional:bool has_bias:bool input_size:i64 hidden_size:i64 num_layers:i64 num_directions:i64 "
        "dropout:f32 zoneout_cell:f32 zoneout_hidden:f32 proj_size:i64"
    ),
    "LSTMGrad LSTMGradData LSTMGradWeight": (
        "bidirectional:bool has_bias:bool input_size:i64 hidden_size:i64 num_layers:i64 num_directions:i64 "
        "dropout:f32 zoneout_cell:f32 zoneout_hidden:f32"
    ),
    "LayerNormFusion": "begin_norm_axis:i64 epsilon:f32=1e-05 elementwise_affine:bool begin_params_axis:i64",
    "LayerNormGrad": "begin_norm_axis:i64 begin_params_axis:i64",
    "LeakyRelu": "negative_slope:f32",
    "LpNormalization": "axis:i64 p:i64",
    "LshProjection": "type:i8",
    "MatMulFusion": "transpose_a:bool transpose_b:bool activation_type:i8",
    "MaximumGrad MinimumGrad": "grad_x:bool grad_y:bool",
    "Mfcc": "freq_upper_limit:f32 freq_lower_limit:f32 filter_bank_channel_num:i64 dct_coeff_num:i64",
    "NonMaxSuppression": "center_point_box:i64",
    "PReLUFusion": "channel_shared:bool",
    "PadFusion": "paddings:Rows padding_mode:i8 constant_value:f32",
    "PartialFusion": "sub_graph_index:i64",
    "PowFusion": "scale:f32=1 shift:f32",
    "PowerGrad": "power:f32 scale:f32 shift:f32",
    "PriorBox": (
        "min_sizes:i64[] max_sizes:i64[] aspect_ratios:f32[] variances:f32[] image_size_w:i64 image_size_h:i64 "
        "step_w:f32 step_h:f32 clip:bool flip:bool offset:f32"
    ),
    "QuantDTypeCast": "src_t:i64 dst_t:i64 axis:i64",
    "ROIPooling": "pooled_h:i64 pooled_w:i64 scale:f32",
    "RandomNormal": "seed:f32 mean:f32 scale:f32",
    "RandomStandardNormal UniformReal": "seed:i64 seed2:i64",
    "Range": "d_type:i64 start:i64 limit:i64 delta:i64=1",
    "ReduceFusion": "keep_dims:bool mode:i8 reduce_to_end:bool coeff:f32",
    "ReduceScatter": "group:str mode:i8 rank_size:i32",
    "Resize": (
        "format:i32 method:i8 new_height:i64 new_width:i64 preserve_aspect_ratio:bool coordinate_transform_mode:i8 "
        "cubic_coeff:f32 exclude_outside:i64 extrapolation_value:f32 nearest_mode:i8"
    ),
    "ResizeGrad": "method:i8 align_corners:bool",
    "ReverseSequence": "seq_dim:i64 batch_dim:i64",
    "ReverseV2 Softmax Squeeze Unsqueeze": "axis:i64[]",
    "Rfft": "fft_length:i64",
    "SGD": "nesterov:bool dampening:f32 weight_decay:f32",
    "ScaleFusion": "axis:i64 activation_type:i8",
    "SkipGram": "include_all_grams:bool max_skip_size:i64 ngram_size:i64",
    "SliceFusion": "axes:i64[]",
    "SmoothL1Loss SmoothL1LossGrad": "beta:f32",
    "SpaceToBatch": "block_size:i64[] paddings:Rows",
    "SpaceToBatchND": "block_shape:i64[] paddings:Rows",
    "SpaceToDepth": "block_size:i64 format:i32",
    "SparseSoftmaxCrossEntropyWithLogits": "is_grad:bool",
    "Splice": "context:i64[] forward_indexes:i64[] output_dim:i64",
    "Split": "output_num:i64 size_splits:i64[] axis:i64",
    "SplitWithOverlap": "split_dim:i64 number_split:i64 ratio:i64[] extend_top:i64[] extend_bottom:i64[]",
    "StridedSlice StridedSliceGrad": (
        "begin_mask:i64 end_mask:i64 ellipsis_mask:i64 new_axis_mask:i64 shrink_axis_mask:i64"
    ),
    "TensorArray": "dynamic_size:bool identical_element_shapes:bool element_shape:i32[] data_type:i32",
    "TensorListFromTensor TensorListReserve": "element_dtype:i64 shape_type:i64",
    "TensorListGetItem TensorListSetItem": "element_dtype:i64",
    "TensorListStack": "num_elements:i64 element_dtype:i64",
    "TileFusion": "dims:i64[]",
    "TopKFusion": "sorted:bool=1 axis:i64 largest:i64",
}
_FIELDS_BY_OPERATOR = {op: fields for ops, fields in _FIELDS.items() for op in ops.split()}
ATTRIBUTES = {op: _FIELDS_BY_OPERATOR.get(op, "") for op in OPERATORS}
