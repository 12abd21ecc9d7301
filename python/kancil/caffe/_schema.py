"""The fields of Caffe's messages that Kancil reads, or knows to be harmless.

A field is `name:type`, with `*` if it repeats, `@number` if a `.caffemodel` is read by it, and
`=default`. A type with `|` is an enum.
"""

from __future__ import annotations

import functools
import re
from typing import Any

from kancil._extras import require

_ENGINE, _PHASE = "engine:DEFAULT|CAFFE|CUDNN|MKL2017|MKLDNN", "phase:TEST|TRAIN"
_SIDES = " ".join(f"{name}_{side}:int32" for name in ("pad", "kernel", "stride") for side in "hw")
_AFFINE = "scale:float=1 shift:float=0"

# A layer's `NAME_param`.
PARAMETERS = {
    "argmax": "out_max_val:bool=false top_k:int32=1 axis:int32",
    "batch_norm": f"use_global_stats:bool moving_average_fraction:float eps:float=1e-5 {_ENGINE}",
    "bias": "axis:int32=1 num_axes:int32=1 filler:Filler",
    "clip": "min:float max:float",
    "concat": "axis:int32=1 concat_dim:int32",
    "convolution": "num_output:int32=0 bias_term:bool=true pad:int32* kernel_size:int32* "
    f"stride:int32* dilation:int32* {_SIDES} group:int32=1 weight_filler:Filler "
    f"bias_filler:Filler axis:int32=1 force_nd_im2col:bool {_ENGINE}",
    "crop": "axis:int32=2 offset:int32*",
    "detection_output": "num_classes:int32=0 share_location:bool=true background_label_id:int32=0 "
    "nms_param:Nms code_type:CORNER|CENTER_SIZE|CORNER_SIZE=CORNER keep_top_k:int32=-1 "
    "variance_encoded_in_target:bool=false confidence_threshold:float save_output_param:Report "
    "visualize:bool visualize_threshold:float save_file:string",
    "dropout": "dropout_ratio:float=0.5",
    "eltwise": "operation:PROD|SUM|MAX=SUM coeff:float* stable_prod_grad:bool",
    "elu": "alpha:float=1",
    "exp": f"base:float=-1 {_AFFINE}",
    "flatten": "axis:int32=1 end_axis:int32=-1",
    "inner_product": "num_output:int32=0 bias_term:bool=true weight_filler:Filler "
    "bias_filler:Filler axis:int32=1 transpose:bool=false",
    "input": "shape:Shape*",
    "interp": "height:int32 width:int32 zoom_factor:int32=1 shrink_factor:int32=1 "
    "pad_beg:int32=0 pad_end:int32=0",
    "log": f"base:float=-1 {_AFFINE}",
    "lrn": "local_size:int32=5 alpha:float=1 beta:float=0.75 k:float=1 "
    f"norm_region:ACROSS_CHANNELS|WITHIN_CHANNEL=ACROSS_CHANNELS {_ENGINE}",
    "mvn": "normalize_variance:bool=true across_channels:bool=false eps:float=1e-9",
    "norm": "across_spatial:bool=true scale_filler:Filler channel_shared:bool=true eps:float=1e-10",
    "permute": "order:int32*",
    "pooling": f"pool:MAX|AVE=MAX pad:int32 kernel_size:int32 stride:int32 {_SIDES} "
    f"global_pooling:bool=false round_mode:CEIL|FLOOR=CEIL ceil_mode:bool=true {_ENGINE}",
    "power": f"power:float=1 {_AFFINE}",
    "prelu": "filler:Filler channel_shared:bool=false",
    "prior_box": "min_size:float* max_size:float* aspect_ratio:float* flip:bool=true "
    "clip:bool=false variance:float* img_size:int32 img_h:int32 img_w:int32 step:float "
    "step_h:float step_w:float offset:float=0.5",
    "reduction": "operation:SUM|ASUM|SUMSQ|MEAN=SUM axis:int32=0 coeff:float=1",
    "relu": f"negative_slope:float=0 {_ENGINE}",
    "reshape": "shape:Shape axis:int32=0 num_axes:int32=-1",
    "scale": "axis:int32=1 num_axes:int32=1 filler:Filler bias_term:bool=false bias_filler:Filler",
    "shuffle_channel": "group:int32=1",
    "sigmoid": _ENGINE,
    "slice": "axis:int32=1 slice_point:int32* slice_dim:int32",
    "softmax": f"axis:int32=1 {_ENGINE}",
    "swish": "beta:float=1",
    "tanh": _ENGINE,
    "threshold": "threshold:float=0",
    "tile": "axis:int32=1 tiles:int32=1",
    "upsample": "scale:float=2",
}
# The old format's types, with today's names.
OLD_TYPES = {
    re.sub("(?<=r)(?=P)", "_", name).upper(): name
    for name in re.findall(
        r"\w+",
        "AbsVal ArgMax BNLL Concat Convolution Deconvolution Dropout Eltwise Exp Flatten LRN MVN "
        "InnerProduct Pooling Power ReLU Sigmoid Silence Softmax Split Slice TanH Threshold",
    )
}
_SHARED = "bottom:string* top:string* include:Rule* exclude:Rule* loss_weight:float* " + " ".join(
    f"{name}_param:{name}" for name in PARAMETERS
)
_MESSAGES = PARAMETERS | {
    "Shape": "dim:int64*@1",
    "Blob": "shape:Shape@7 data:float*@5 double_data:double*@8 num:int32@1 channels:int32@2 "
    "height:int32@3 width:int32@4",
    "Filler": "type:string=constant value:float min:float=0 max:float=1 mean:float=0 std:float=1 "
    "sparse:int32 variance_norm:FAN_IN|FAN_OUT|AVERAGE",
    "Nms": "nms_threshold:float=0.3 top_k:int32=-1 eta:float=1",
    "Report": "output_directory:string output_name_prefix:string output_format:string "
    "label_map_file:string name_size_file:string num_test_image:int32",
    "Rule": f"{_PHASE} min_level:int32 max_level:int32 stage:string* not_stage:string*",
    "State": f"{_PHASE} level:int32=0 stage:string*",
    "Sharing": "name:string share_mode:STRICT|PERMISSIVE lr_mult:float=1 decay_mult:float",
    "Layer": f"name:string@1 type:string@2 blobs:Blob*@7 param:Sharing* {_PHASE} "
    f"propagate_down:bool* {_SHARED}",
    "OldestLayer": "name:string@1 blobs:Blob*@50",
    "OldLayer": f"name:string@4 type:NONE|{'|'.join(OLD_TYPES)} blobs:Blob*@6 layer:OldestLayer@1 "
    f"param:string* blobs_lr:float* weight_decay:float* {_SHARED}",
    "Net": "name:string@1 layer:Layer*@100 layers:OldLayer*@2 input:string* input_dim:int32* "
    "input_shape:Shape* force_backward:bool debug_info:bool state:State engine:string",
}
_FIELD = re.compile(r"(\w+):([\w|]+)(\*?)(?:@(\d+))?(?:=(\S+))?")
_UNUSED_NUMBERS = 5000


@functools.cache
def net_class() -> Any:
    descriptors, pools, factory = (
        require(f"google.protobuf.{name}", "onnx")
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory")
    )
    file, kinds = descriptors.FileDescriptorProto(name="caffe"), descriptors.FieldDescriptorProto
    for title, fields in _MESSAGES.items():
        message = file.message_type.add(name=title)
        for i, (name, kind, many, number, default) in enumerate(_FIELD.findall(fields)):
            field = message.field.add(name=name, number=int(number or _UNUSED_NUMBERS + i))
            field.label = kinds.LABEL_REPEATED if many else kinds.LABEL_OPTIONAL
            if default:
                field.default_value = default
            if "|" in kind:
                enum = message.enum_type.add(name=name.title())
                for k, value in enumerate(kind.split("|")):
                    enum.value.add(name=value, number=k)
                field.type, field.type_name = kinds.TYPE_ENUM, f".{title}.{enum.name}"
            elif kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
                field.options.packed = bool(many and number)
    (pool := pools.DescriptorPool()).Add(file)
    return factory.GetMessageClass(pool.FindMessageTypeByName("Net"))
