"""Caffe's `.prototxt` and `.caffemodel` files, as Models. They need the `onnx` extra's protobuf."""

from kancil.caffe._net import Caffe
from kancil.caffe._weights import load, save

__all__ = ["Caffe", "load", "save"]
