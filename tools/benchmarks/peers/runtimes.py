"""ONNX Runtime, OpenVINO and OpenCV. Each is imported only by the worker that runs it."""

import os
import sys
from pathlib import Path

import numpy as np

from benchmarks import exported
from benchmarks.worker import Step


def onnx_runtime(folder: str, precision: str, threads: int) -> Step:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(
        Path(folder, exported.MODEL), options, providers=["CPUExecutionProvider"]
    )
    feed = {session.get_inputs()[0].name: np.load(Path(folder, exported.INPUT))}
    exported.check(session.run(None, feed)[0], folder, precision)
    return lambda: session.run(None, feed)


def openvino(folder: str, precision: str, threads: int) -> Step:
    # The package would import its model converter, which sends telemetry. The runtime does not
    # need it to read ONNX.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    import openvino as ov

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bfloat16" else "f32",
    }
    compiled = ov.Core().compile_model(Path(folder, exported.MODEL), "CPU", settings)
    request = compiled.create_infer_request()
    request.set_input_tensor(ov.Tensor(np.load(Path(folder, exported.INPUT))))
    exported.check(request.infer()[0], folder, precision)
    return lambda: request.infer(share_outputs=True)


def opencv(source: str, shape: list[int], threads: int) -> Step:
    import cv2

    cv2.setNumThreads(threads)
    weights = Path(source).with_suffix(".weights" if source.endswith(".cfg") else ".caffemodel")
    net, x = (
        cv2.dnn.readNet(str(weights), source),
        np.random.default_rng(0).random(shape, np.float32),
    )
    outputs = net.getUnconnectedOutLayersNames()

    def step() -> object:
        net.setInput(x)
        return net.forward(outputs)

    return step
